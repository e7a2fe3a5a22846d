"""The rules of `--changed`.

the changed file                             selects                                     rule
-------------------------------------------  ------------------------------------------  ------------------
one that a compile reads                     those operators                             _select_readers
a source that was added or deleted           also its owner, and who includes its name   _select_readers
a file in op_host/config/<soc>               its operator                                _select_by_config
host code, or an operator's own cmake file   see host_code.py                            _select_by_host_code
ascendc_config.json                          the operators whose entries differ          _select_by_entries
what all share, and what farm does not know  all                                         _why_all
"""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

from farm.cann.affected.host_code import HostCode
from farm.cann.affected.reads import ReadFinder, Reads
from farm.cann.inputs.sources import SourceScanner
from farm.cann.plan.plan import Operator, Plan
from farm.cann.prepare.originals import Originals
from farm.cann.prepare.repository import OPTIONS_FILE, Role, is_header, is_unused, operator_names, role_of
from farm.cann.prepare.staleness import Staleness
from farm.cann.tree import BINARY_CONFIG
from farm.errors import InputError
from farm.store.snapshot import Snapshot
from farm.system.git import Change

SETTINGS_FILE = "farm.toml"
SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".cxx")
OUTPUT_FOLDERS = ("binary", "simulated")
# What the repositories keep for their own CI, packages and licence checks.
NOT_FOR_KERNELS = ("scripts/ci/", "scripts/package/", "classify_rule.yaml", "OAT.xml", "LICENSE")
_WORDS = {"changed": "changed", "added": "was added", "deleted": "was deleted"}
_DYNAMIC_SHAPE = re.compile(r'"shape":\s*\[[^\]]*-')


class Changes(NamedTuple):
    # By path from the tree's root.
    files: Mapping[str, Change]
    # Those that are submodules, other checkouts or links to folders. git does not say what changed in them.
    folders: frozenset[str]
    # What a file held before. Empty if it was not there.
    earlier: Callable[[str], bytes]


def affected(plan: Plan, changes: Changes, scanner: SourceScanner, snapshot: Snapshot) -> dict[str, str]:
    """The reason for each operator that is affected, by type."""
    originals = Originals(plan.tree)
    if reason := next(_reasons_for_all(plan, changes, originals), None):
        return {operator.type: reason for operator in plan.operators}
    return _Selector(plan, changes, originals, ReadFinder(plan, originals, scanner, snapshot)).select()


def _reasons_for_all(plan: Plan, changes: Changes, originals: Originals) -> Iterator[str]:
    for path, how in changes.files.items():
        if why := _why_all(plan, path, how, is_folder=path in changes.folders):
            yield f"{path} {_WORDS[how]}, and {why}"
    # The plan itself may then be wrong, and lack a new operator.
    for stale in Staleness(plan.tree, originals).of_plan(plan):
        if stale.kind != "library":
            yield f"the tree must be prepared before farm can tell. {stale.message}".removesuffix(".")


def _why_all(plan: Plan, path: str, how: Change, *, is_folder: bool) -> str | None:
    tree, role, (top, *rest) = plan.tree, role_of(path), path.split("/")
    if top == tree.build_name:
        # Somebody keeps the prepared tree in git.
        is_harmless = rest[:2] == ["tbe", "ascendc"] or (rest and rest[0] in OUTPUT_FOLDERS)
        return None if is_harmless else "any operator may depend on it"
    if is_folder and ("third_party" in path.split("/") or not is_unused(tree, f"{path}/")):
        return "farm cannot tell what in it has changed"
    if is_folder or is_unused(tree, path) or path == OPTIONS_FILE or path.startswith(NOT_FOR_KERNELS):
        return None
    if role in (Role.RULE, Role.DEFINITION) and not _is_shared(plan, path):
        return None
    if (
        role in (Role.RULE, Role.DEFINITION)
        or path.startswith(BINARY_CONFIG)
        or os.path.basename(path) == SETTINGS_FILE
    ):
        return "it affects how every operator is built"
    # A new file matters only if another has changed to name it.
    return None if role or how == "added" or top == ".." else "farm cannot tell what reads it"


def _is_shared(plan: Plan, path: str) -> bool:
    return operator_names(plan.tree, path) <= {"common"}


class _Selector:
    def __init__(self, plan: Plan, changes: Changes, originals: Originals, finder: ReadFinder) -> None:
        self._plan, self._tree, self._changes, self._originals = plan, plan.tree, changes, originals
        self._host_code = HostCode(plan.tree, changes.files)
        self._reasons: dict[str, str] = {}
        self._reads: dict[str, Reads] = {}
        for operator in plan.operators:
            try:
                self._reads[operator.type] = finder.reads_of(operator)
            except InputError:
                self._reasons[operator.type] = "its sources cannot be read"

    def select(self) -> dict[str, str]:
        for path, how in (self._unprepared_changes() | dict(self._changes.files)).items():
            reason = f"{path} {_WORDS[how]}"
            self._select_readers(path, how, reason)
            if path == OPTIONS_FILE:
                self._select_by_entries(path, reason)
            elif not is_unused(self._tree, path) and len(self._reasons) < len(self._plan.operators):
                self._select_by_config(path, reason)
                self._select_by_host_code(path, reason)
        self._select_stale_copies()
        return self._reasons

    def _select(self, reason: str, condition: Callable[[Operator], object] = lambda _: True) -> None:
        for operator in self._plan.operators:
            if operator.type not in self._reasons and condition(operator):
                self._reasons[operator.type] = reason

    def _select_owners(self, path: str, reason: str) -> None:
        names = self._host_code.owners(path)
        self._select(reason, lambda operator: operator.name in names)

    def _select_readers(self, path: str, how: Change, reason: str) -> None:
        self._select(reason, lambda operator: path in self._reads[operator.type].paths)
        name, is_used = os.path.basename(path), not is_unused(self._tree, path)
        if how != "changed" and (is_used or is_header(name)):
            # It may hide another file of its name, or no longer does.
            self._select(reason, lambda operator: self._reads[operator.type].may_name(name))
        if how != "changed" and is_used and role_of(path) is Role.KERNEL:
            self._select_owners(path, reason)

    def _select_by_config(self, path: str, reason: str) -> None:
        if f"op_host/config/{self._plan.soc}/" in path:
            self._select_owners(path, reason)
            stem = re.sub(r"_(binary\.json|simplified_key\.ini)$", "", os.path.basename(path))
            self._select(reason, lambda operator: operator.name == stem)

    def _select_by_host_code(self, path: str, reason: str) -> None:
        if not (role_of(path) or is_header(path)) or not (sources := self._host_code.reach(path)):
            return
        reach = self._host_code.with_namesakes(sources, self._changes.earlier(path))
        for source in sorted(reach.sources, key=lambda source: (source != path, source)):
            through = reason if source == path else f"{reason}, and {source} depends on it"
            self._select_owners(source, through)
            if _is_shared(self._plan, source) and source.endswith(SOURCE_SUFFIXES):
                self._select(f"{through}, and all operators share that host code")
        self._select(f"{reason}, and its host code names this operator", lambda one: reach.names(one.type))
        if role_of(path) is Role.RULE and "ALL" in reach.words:
            self._select(f"{reason}, and it may set options for ALL")
        if any(role_of(source) is Role.LIBRARY for source in reach.sources):
            self._select(
                f"{reason}, and a kernel with a static shape runs the tiling code", _has_static_shape
            )

    def _select_by_entries(self, path: str, reason: str) -> None:
        try:
            old, new = map(_entries_by_name, (self._changes.earlier(path), self._host_code.text_of(path)))
        except (ValueError, TypeError, KeyError):
            self._select(reason)
            return
        names = {name for name in old.keys() | new.keys() if old[name] != new[name]}
        self._select(reason, lambda operator: not names.isdisjoint({operator.type, operator.name, "ALL"}))

    def _unprepared_changes(self) -> dict[str, Change]:
        """A tree that was prepared on another branch has copies that git knows nothing of."""
        ascendc = f"{self._tree.build_name}/tbe/ascendc/"
        copies = {path for reads in self._reads.values() for path in reads.paths if path.startswith(ascendc)}
        tops = {path.removeprefix(ascendc).partition("/")[0] for path in copies} | {"common", "inc"}
        found = (mismatch for top in sorted(tops) for mismatch in self._originals.added_or_deleted(top))
        return {os.path.relpath(one.original, self._tree.root): one.how for one in found}

    def _select_stale_copies(self) -> None:
        """The original may include a changed file that its copy does not."""
        mismatches_of = cache(lambda copy: self._originals.changed([copy], self._plan.soc))
        for operator in self._plan.operators:
            if operator.type not in self._reasons:
                found = (
                    one for path in sorted(self._reads[operator.type].paths) for one in mismatches_of(path)
                )
                if mismatch := next(found, None) or next(self._originals.stale_configs(operator), None):
                    self._reasons[operator.type] = str(mismatch).removesuffix(".")


def _has_static_shape(operator: Operator) -> bool:
    return not all(_DYNAMIC_SHAPE.search(kernel.document) for kernel in operator.kernels)


def _entries_by_name(text: bytes) -> dict[str, list[Any]]:
    entries = defaultdict(list)
    for entry in json.loads(text):
        entries[entry["name"]].append(entry)
    return entries
