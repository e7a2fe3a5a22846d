"""Finds what in a prepared tree is older than its sources: copies, generated files and the tiling library."""

import contextlib
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Literal, NamedTuple

from farm.cann.checkout import Role, list_sources, operator_names, role_of
from farm.cann.includes import find_includes
from farm.cann.ops_info import OpsInfo
from farm.cann.originals import Originals
from farm.cann.plan import Operator, Plan
from farm.cann.prepare_record import SELECTING_OPTIONS, Change, digest_sources, library_mark, read_record
from farm.cann.tree import Tree, is_cmake_project
from farm.files import stamp

# "rules" is what a change to cmake's own files may have outdated: anything that is generated.
StaleKind = Literal["copy", "generated", "rules", "library"]
MOST_SHOWN = 10
_WORDS = {"changed": "has changed", "added": "was added", "deleted": "was deleted"}


class Stale(NamedTuple):
    kind: StaleKind
    message: str


def describe_stale(found: Iterable[Stale]) -> str:
    lines = list(dict.fromkeys(stale.message for stale in found))
    more = [f"There are {len(lines) - MOST_SHOWN} more."] * (len(lines) > MOST_SHOWN)
    return "\n".join([*lines[:MOST_SHOWN], *more])


class Effects:
    """What a changed source outdates, besides its own copy."""

    def __init__(self, tree: Tree, sources: Collection[str]) -> None:
        self._tree, self._sources = tree, sources
        self._reached: dict[frozenset[str], set[str]] = {}

    def on_generated(self, path: str, how: Change) -> set[str] | None:
        """None if it outdates nothing generated. Else the operators concerned, which may be empty for all."""
        role, names = role_of(path), operator_names(self._tree, path)
        if role in (Role.DEFINITION, Role.RULE):
            return names
        if role is Role.CONFIG:
            # Whether there is one decides between copying and generating it.
            return names if how != "changed" and path.endswith("_binary.json") else None
        if (
            role is Role.KERNEL
            and how != "changed"
            and path.endswith(".cpp")
            and self._lacks_script(path, names)
        ):
            return names
        is_included = os.path.basename(path) in self._included_by(self._with_role[Role.DEFINITION])
        return set() if is_included else None

    def on_library(self, path: str) -> bool:
        """Tiling code includes the headers in which kernels declare their structs and keys."""
        role = role_of(path)
        if role is not Role.KERNEL or path.endswith(".cpp"):
            return role is Role.LIBRARY
        own = path.partition("op_kernel/")[0]
        starts = frozenset(source for source in self._with_role[Role.LIBRARY] if source.startswith(own))
        return os.path.basename(path) in self._included_by(starts)

    def _lacks_script(self, path: str, names: set[str]) -> bool:
        """cmake writes no script for an operator whose source it does not find."""
        has_folder = (self._tree.root / path.partition("op_kernel/")[0] / "op_kernel").is_dir()
        scripts = (script for name in names for script in self._tree.tbe.glob(f"dynamic/{name}*.py"))
        return not has_folder or not any(scripts)

    def _included_by(self, starts: frozenset[str]) -> set[str]:
        """File names. Host code has search folders of its own, so any source of that name counts."""
        if starts not in self._reached:
            reached, pending = self._reached.setdefault(starts, set()), list(starts)
            while pending:
                with contextlib.suppress(OSError):
                    includes = find_includes((self._tree.root / pending.pop()).read_bytes())
                    names = {os.path.basename(include.name) for include in includes} - reached
                    reached |= names
                    pending += (path for name in names for path in self._by_name.get(name, ()))
        return self._reached[starts]

    @cached_property
    def _with_role(self) -> dict[Role, frozenset[str]]:
        roles = {path: role_of(path) for path in self._sources}
        return {role: frozenset(path for path in roles if roles[path] is role) for role in Role}

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        by_name: dict[str, list[str]] = {}
        for path in self._sources:
            by_name.setdefault(os.path.basename(path), []).append(path)
        return by_name


class Staleness:
    """Sources are judged by their contents if there is a record of preparing, and else by their times."""

    def __init__(self, tree: Tree, originals: Originals) -> None:
        self._tree, self._originals = tree, originals
        self._ascendc = f"{tree.tbe.relative_to(tree.root)}/ascendc/"
        self._checked_files: set[str] = set()
        self._checked_folders: set[str] = set()
        self._record = read_record(tree)

    def of_plan(self, plan: Plan) -> Iterator[Stale]:
        """All but copies."""
        tree, record = self._tree, self._record
        if record and not record.finished:
            yield Stale("generated", f"Preparing {tree.root} has not finished.")
            return
        for option in sorted(record.changed_options(tree).intersection(SELECTING_OPTIONS)) if record else ():
            yield Stale(
                "generated", f"The cmake option {option} has changed since the scripts were generated."
            )
        yield from self._scripts_of_other_socs(plan)
        stamps = list_sources(tree)
        times = {path: mark[2] for path, mark in stamps.items() if mark}
        effects, built = Effects(tree, stamps), _time_of(tree.library)
        if record:
            for_generated = record.changes(digest_sources(tree, stamps, record.sources))
        else:
            products = [tree.ops_info(plan.soc), *(operator.script for operator in plan.operators)]
            for_generated = _newer(times, min(map(_time_of, products)))
            yield from self._deleted_operators(plan)
        # The record says nothing of a library that somebody has built again since.
        for_library = (
            for_generated if record and record.library == library_mark(tree) else _newer(times, built)
        )
        yield from self._generated(plan, for_generated, effects)
        for path, how in sorted(for_library.items()):
            if built and effects.on_library(path) and self._is_configured(operator_names(tree, path)):
                yield Stale("library", f"{self._named(path)} {_WORDS[how]} since {tree.library} was built.")

    def of_copies(self, operator: Operator, paths: Collection[str]) -> Iterator[Stale]:
        """`paths` are what the operator's compiles read. No file is reported twice."""
        unchecked = set(paths) - self._checked_files
        self._checked_files |= unchecked
        tops = {path.removeprefix(self._ascendc).partition("/")[0] for path in unchecked}
        tops |= {operator.name, "common", "inc"}
        found = [*self._originals.changed(unchecked), *self._originals.stale_configs(operator)]
        accepted = set(self._record.unmatched if self._record else ())
        for top in sorted(tops - self._checked_folders):
            unmatched = self._originals.added_or_deleted(top)
            found += (one for one in unmatched if str(one.copy.relative_to(self._tree.root)) not in accepted)
        self._checked_folders |= tops
        return (Stale("copy", str(mismatch)) for mismatch in found)

    def _generated(self, plan: Plan, changes: Mapping[str, Change], effects: Effects) -> Iterator[Stale]:
        selected, can_generate = (
            {operator.name for operator in plan.operators},
            is_cmake_project(plan.tree.root),
        )
        for path, how in sorted(changes.items()):
            names = effects.on_generated(path, how)
            if names is None or not (names or can_generate):
                continue
            if not names or names & selected or (plan.complete and self._is_configured(names)):
                kind: StaleKind = "rules" if role_of(path) is Role.RULE else "generated"
                yield Stale(
                    kind, f"{self._named(path)} {_WORDS[how]} since the ops-info and scripts were generated."
                )

    def _deleted_operators(self, plan: Plan) -> Iterator[Stale]:
        folders = self._originals.operator_folders
        if folders and is_cmake_project(self._tree.root) and not self._tree.is_on("MODULE_EXT"):
            for operator in plan.operators:
                copy = self._tree.tbe / "ascendc" / operator.name
                if operator.name not in folders and copy.is_dir():
                    yield Stale(
                        "generated", f"The operator {operator.name} was deleted, but {copy} is still there."
                    )

    def _scripts_of_other_socs(self, plan: Plan) -> Iterator[Stale]:
        """cmake writes each SOC's options into one set of scripts, and leaves a stamp file when it has."""
        tree = self._tree
        stamps = {path.parent.name: _time_of(path) for path in tree.tbe.glob("*/.gen_timestamp")}
        later = {soc for soc, at in stamps.items() if at > stamps.get(plan.soc, 0)}
        scripts = {
            one.script.stem: one.script for one in plan.operators if one.script.parent.name == "dynamic"
        }
        for soc in sorted((later | set(tree.configured_socs())) - {plan.soc}) if scripts else ():
            declared = OpsInfo(tree, soc, []).declarations if tree.ops_info(soc).is_file() else []
            if shared := sorted(scripts.keys() & {declaration.op_file for declaration in declared}):
                others = f", and so may {len(shared) - 1} more" if len(shared) > 1 else ""
                yield Stale(
                    "generated",
                    f"{scripts[shared[0]]} may hold the compile options of {soc}, not of {plan.soc}{others}.",
                )

    def _is_configured(self, names: set[str]) -> bool:
        """A tree can be limited to some operators, whose dependencies then have copies too."""
        wanted = set(self._tree.cache.get("ASCEND_OP_NAME", "").replace(",", ";").split(";")) - {""}
        return not (wanted and names) or any(
            name in wanted or (self._tree.tbe / "ascendc" / name).is_dir() for name in names
        )

    def _named(self, path: str) -> str:
        return os.path.normpath(self._tree.root / path)


def _newer(times: Mapping[str, int], than: int) -> dict[str, Change]:
    return {path: "changed" for path, at in times.items() if at > than}


def _time_of(path: os.PathLike[str]) -> int:
    mark = stamp(os.fspath(path))
    return mark[2] if mark else 0
