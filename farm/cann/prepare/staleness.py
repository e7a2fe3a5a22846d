"""Finds what in a prepared tree is older than its sources: copies, generated files and the tiling library."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

from farm.cann.plan.ops_info import OpsInfo
from farm.cann.plan.plan import Operator, Plan
from farm.cann.prepare.effects import Effects
from farm.cann.prepare.originals import Originals
from farm.cann.prepare.record import SELECTING_OPTIONS, digest_sources, library_mark, read_record
from farm.cann.prepare.repository import Role, list_sources, operator_names, role_of
from farm.cann.tree import Tree, is_cmake_project
from farm.errors import first_few
from farm.system.files import modified_at
from farm.system.git import Change

# "rules" is what a change to cmake's own files may have outdated: anything that is generated.
StaleKind = Literal["copy", "generated", "rules", "library"]
_WORDS = {"changed": "has changed", "added": "was added", "deleted": "was deleted"}


class Stale(NamedTuple):
    kind: StaleKind
    message: str


def describe_stale(found: Iterable[Stale]) -> str:
    return "\n".join(first_few(list(dict.fromkeys(stale.message for stale in found))))


class Staleness:
    """Sources are judged by their contents if there is a record of preparing, and else by their times."""

    def __init__(self, tree: Tree, originals: Originals) -> None:
        self._tree, self._originals = tree, originals
        self._ascendc = f"{tree.tbe.relative_to(tree.root)}/ascendc/"
        self._checked_files: set[str] = set()
        self._checked_folders: set[str] = set()
        record = read_record(tree)
        self._record = record if record and record.describes(tree) else None

    def of_plan(self, plan: Plan) -> Iterator[Stale]:
        """All but copies."""
        tree, record = self._tree, self._record
        if record and record.stage != "finished":
            yield Stale("generated", f"Preparing {tree.root} has not finished.")
            return
        if record and tree.former_root:
            yield Stale("generated", f"{tree.root} was prepared in another place, {tree.former_root}.")
            return
        for option in sorted(record.changed_options(tree).intersection(SELECTING_OPTIONS)) if record else ():
            yield Stale(
                "generated", f"The cmake option {option} has changed since the scripts were generated."
            )
        yield from self._scripts_of_other_socs(plan)
        stamps = list_sources(tree)
        # Only a ctime shows a file that came with an old time, but copying a tree sets them all.
        times = {path: mark.ctime if record else mark.mtime for path, mark in stamps.items() if mark}
        effects, built = Effects(tree, stamps), modified_at(tree.library)
        if record:
            for_generated = record.changes(digest_sources(tree, stamps, record.sources))
        else:
            products = [tree.ops_info(plan.soc), *(operator.script for operator in plan.operators)]
            for_generated = _newer(times, min(map(modified_at, products)))
            yield from self._deleted_operators(plan)
        # The record says nothing of a library that somebody has built again since.
        for_library = (
            for_generated if record and record.library == library_mark(tree) else _newer(times, built)
        )
        yield from self._generated(plan, for_generated, effects)
        for path, how in sorted(for_library.items()):
            if built and effects.outdates_library(path) and self._is_configured(operator_names(tree, path)):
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
        selected = {operator.name for operator in plan.operators}
        can_generate = is_cmake_project(plan.tree.root)
        for path, how in sorted(changes.items()):
            if not effects.outdates_generated(path, how):
                continue
            names = effects.outdated_operators(path)
            is_wanted = plan.complete or any(map(plan.would_select, names))
            is_used = names & selected or (is_wanted and self._is_configured(names))
            if is_used if names else can_generate:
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
        stamps = {path.parent.name: modified_at(path) for path in tree.tbe.glob("*/.gen_timestamp")}
        later = {soc for soc, at in stamps.items() if at > stamps.get(plan.soc, 0)}
        scripts = {operator.script.stem: operator.script for operator in plan.operators}
        for soc in sorted((later | set(tree.configured_socs())) - {plan.soc}) if scripts else ():
            declared = OpsInfo(tree, soc, []).declarations if tree.ops_info(soc).is_file() else []
            if shared := sorted(scripts.keys() & {declaration.op_file for declaration in declared}):
                others = f", and so may {len(shared) - 1} more" if len(shared) > 1 else ""
                yield Stale(
                    "generated",
                    f"{scripts[shared[0]]} may hold the compile options of {soc}, not of {plan.soc}{others}. "
                    "Prepare one SOC at a time, with --soc.",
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
