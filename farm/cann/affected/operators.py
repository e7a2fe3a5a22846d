"""The rules of `--changed` that need only the sources, so that they can decide what is configured.

the changed file                             selects
-------------------------------------------  ------------------------------------------------------------
one that a kernel may read                   those operators, unless their scripts then show otherwise
host code, a config file or a cmake file     the operators that `Effects.inputs_of` has it for, now or before
ascendc_config.json                          the operators whose entries differ
what all share, and what farm does not know  all
"""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from farm.cann.prepare.effects import Effects
from farm.cann.prepare.repository import OPTIONS_FILE, Role, is_header, is_unused, may_be_read, role_of
from farm.cann.prepare.source_files import EarlierFiles
from farm.cann.prepare.state import TreeState
from farm.cann.prepare.units import SHARED, is_shared
from farm.cann.tree import BINARY_CONFIG
from farm.system.git import Change

SETTINGS_FILE = "farm.toml"
OUTPUT_FOLDERS = ("binary", "simulated")
# What the repositories keep for their own CI, packages and licence checks.
NOT_FOR_KERNELS = ("scripts/ci/", "scripts/package/", "classify_rule.yaml", "OAT.xml", "LICENSE")
_WORDS = {"changed": "changed", "added": "was added", "deleted": "was deleted"}


class ChangedFiles(NamedTuple):
    # By path from the tree's root.
    files: Mapping[str, Change]
    # Those that are submodules, other checkouts or links to folders. git does not say what changed in them.
    folders: frozenset[str] = frozenset()
    # What a file held before. Empty if it was not there, or if nobody knows.
    earlier: Callable[[str], bytes] = lambda _: b""


class Affected(NamedTuple):
    """Each with its reason. The operators are known by their units."""

    everything: str
    certainly: dict[str, str]
    # A change lies in their kernel sources, but maybe only in those of another SOC.
    possibly: dict[str, str]

    def reason_for(self, unit: str) -> str:
        return self.everything or self.certainly.get(unit) or self.possibly.get(unit, "")


def describe_change(path: str, how: Change) -> str:
    return f"{path} {_WORDS[how]}"


class UnitInputs:
    """What an operator's kernels depend on, before some changes or after them."""

    def __init__(self, before: Effects, now: Effects, unit: str, soc: str) -> None:
        self._before, self._now, self._unit = before, now, unit
        self._inputs = before.inputs_of(unit, soc) | now.inputs_of(unit, soc)
        self._kernel_sources = before.reads.of("kernels", unit) | now.reads.of("kernels", unit)

    def why_certainly(self, changed: Mapping[str, Change]) -> str:
        inputs, unit = self._inputs, self._unit
        if path := min(inputs.keys() & changed.keys(), key=lambda one: (inputs[one], one), default=None):
            return describe_change(path, changed[path]) + inputs[path]
        if OPTIONS_FILE in changed and self._now.options.of(unit) != self._before.options.of(unit):
            return describe_change(OPTIONS_FILE, changed[OPTIONS_FILE])
        return ""

    def changed_kernel_source(self, changed: Mapping[str, Change]) -> str | None:
        return min(self._kernel_sources & changed.keys(), default=None)


def effects_before(state: TreeState, earlier: Mapping[str, Callable[[], bytes]]) -> Effects:
    """`earlier` gives the text that some files had then."""
    compiled = state.saved_record.compiled if state.saved_record else {}
    return Effects(EarlierFiles(state.files, earlier), compiled)


def affected(state: TreeState, changes: ChangedFiles, soc: str) -> Affected:
    found = Affected(reason_for_all(state, changes), {}, {})
    if found.everything or not (changed := changes.files):
        return found
    before = effects_before(state, {path: partial(changes.earlier, path) for path in changed})
    owners = {before.units.owner(path): path for path in changed if role_of(path) is Role.KERNEL}
    for unit in sorted(one for one in state.units.all if not is_shared(one)):
        inputs = UnitInputs(before, state.effects, unit, soc)
        if why := inputs.why_certainly(changed):
            found.certainly[unit] = why
        if path := inputs.changed_kernel_source(changed) or owners.get(unit):
            found.possibly[unit] = describe_change(path, changed[path])
    return found


def may_select_any(state: TreeState, changes: ChangedFiles) -> bool:
    sources = (path for path in changes.files if not is_unused(state.files.tree, path))
    return any(map(may_be_read, sources)) or bool(reason_for_all(state, changes))


def may_affect_any_project(changes: ChangedFiles) -> ChangedFiles:
    """Without the files that farm does not know, of which any other project has many. Its scripts stay."""

    def stays(path: str) -> bool:
        return may_be_read(path) or path in changes.folders or path.endswith(".sh") or "/" not in path

    return changes._replace(files={path: how for path, how in changes.files.items() if stays(path)})


def reason_for_all(state: TreeState, changes: ChangedFiles) -> str:
    for path, how in changes.files.items():
        if why := _why_all(state, path, how, is_folder=path in changes.folders):
            return f"{describe_change(path, how)}, and {why}"
    return ""


def _why_all(state: TreeState, path: str, how: Change, *, is_folder: bool) -> str | None:
    tree, role, (top, *rest) = state.files.tree, role_of(path), path.split("/")
    if top == tree.build_name:
        # Somebody keeps the prepared tree in git.
        is_harmless = rest[:2] == ["tbe", "ascendc"] or (rest and rest[0] in OUTPUT_FOLDERS)
        return None if is_harmless else "any operator may depend on it"
    if is_folder and ("third_party" in path.split("/") or not is_unused(tree, f"{path}/")):
        return "farm cannot tell what in it has changed"
    if is_folder or is_unused(tree, path) or path == OPTIONS_FILE or path.startswith(NOT_FOR_KERNELS):
        return None
    # A deleted operator is no unit any more, but its files were its own.
    is_for_all = (
        role is Role.RULE
        and state.units.owner(path) == SHARED
        and (state.files.is_file(path) or not rest[1:])
    )
    if is_for_all or path.startswith(BINARY_CONFIG) or os.path.basename(path) == SETTINGS_FILE:
        return "it affects how every operator is built"
    # A new file matters only if another has changed to name it.
    return (
        None if role or is_header(path) or how == "added" or top == ".." else "farm cannot tell what reads it"
    )
