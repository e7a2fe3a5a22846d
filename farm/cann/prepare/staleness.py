"""Finds what in a prepared tree is older than its sources: copies, generated files and the tiling library."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache
from itertools import filterfalse
from pathlib import Path
from typing import Literal, NamedTuple

from farm.cann.plan.ops_info import OpsInfo
from farm.cann.plan.plan import Operator, Plan
from farm.cann.prepare.originals import CHANGE_WORDS, Mismatch
from farm.cann.prepare.record import SELECTING_OPTIONS, library_mark
from farm.cann.prepare.repository import SHARED_TOPS, Role, role_of
from farm.cann.prepare.staleness_by_time import FileTimes, deleted_operators, lost_options
from farm.cann.prepare.state import TreeState
from farm.cann.prepare.units import SHARED
from farm.errors import first_few
from farm.system.files import modified_at, stamp
from farm.system.git import Change

# "rules" is what a change to cmake's own files may have outdated: anything that is generated.
# "objects" is a library that running make again would not cure.
StaleKind = Literal["copy", "generated", "rules", "library", "objects"]


class Stale(NamedTuple):
    kind: StaleKind
    message: str


def describe_stale(found: Iterable[Stale]) -> str:
    return "\n".join(first_few(list(dict.fromkeys(stale.message for stale in found))))


class Staleness:
    """Sources are judged by their contents if there is a record of preparing, and else by their times."""

    def __init__(self, state: TreeState) -> None:
        self._state, self._tree, self._record = state, state.tree, state.record
        self._ascendc = f"{self._tree.tbe.relative_to(self._tree.root)}/ascendc/"
        self._times = FileTimes(state)
        self._changed = cache(lambda path: state.originals.changed([path]))
        self._added_or_deleted = cache(lambda top: list(state.originals.added_or_deleted(top)))

    def of_plan(self, plan: Plan) -> Iterator[Stale]:
        """What is stale for a plan, apart from its copies."""
        tree, record = self._tree, self._record
        if record and not record.is_finished:
            yield Stale("generated", f"Preparing {tree.root} has not finished.")
            return
        if record and record.is_cut_short:
            yield Stale("objects", f"Building {tree.library} was cut short.")
        if record and tree.former_root:
            yield Stale("generated", f"{tree.root} was prepared in another place, {tree.former_root}.")
            return
        for option in sorted(record.changed_options(tree).intersection(SELECTING_OPTIONS)) if record else ():
            yield Stale(
                "generated", f"The cmake option {option} has changed since the scripts were generated."
            )
        yield from self._scripts_of_other_socs(plan)
        if not self._state.has_source_digests:
            for message in (*deleted_operators(self._state, plan), *lost_options(self._state, plan)):
                yield Stale("generated", message)
        planned = {self._state.units.of(one) or one.name for one in plan.operators}
        yield from self.of_products(
            lambda unit: plan.complete or unit in planned or plan.would_select(unit),
            [tree.ops_info(plan.soc), *(operator.script for operator in plan.operators)],
        )

    def of_products(self, selects: Callable[[str], bool], generated: Sequence[Path]) -> Iterator[Stale]:
        """The toolkit, the library, and what is generated for the units that are selected or needed."""
        state, effects = self._state, self._state.effects_of_changes
        oldest = min(filter(None, map(stamp, generated)), key=lambda mark: mark.mtime, default=None)
        if any(map(state.has_other_toolkit_than, (oldest, stamp(self._tree.library)))):
            yield Stale(
                "objects", f"The toolkit {state.toolkit_home} has changed since the tree was prepared."
            )
        needed = cache(lambda: effects.needed_for(filter(selects, effects.units.operators)))

        def is_used(unit: str) -> bool:
            if unit == SHARED:
                return state.can_generate
            return state.is_configured(unit) and (selects(unit) or unit in needed())

        changes = state.changes
        if not state.has_source_digests:
            changes = dict.fromkeys(self._times.newer_than(oldest), "changed")
        outdating = {
            p: how for p, how in changes.items() if any(map(is_used, effects.outdated_by(p, how).generated))
        }
        pending = self._record.pending.items() if self._record else ()
        outdating |= {path: "changed" for unit, path in pending if is_used(unit)}
        for path, how in outdating.items():
            kind: StaleKind = "rules" if role_of(path) is Role.RULE else "generated"
            yield Stale(kind, f"{self._named(path, how)} since the ops-info and scripts were generated.")
        # The record knows which operators the selected ones need. Without it, any may be one of them.
        yield from self._library(is_used if state.has_source_digests else state.is_configured)

    def of_copies(self, operator: Operator, paths: Collection[str]) -> Iterator[Stale]:
        """`paths` are what the operator's compiles read."""
        tops = {path.removeprefix(self._ascendc).partition("/")[0] for path in paths}
        found: list[Mismatch] = [one for path in sorted(paths) for one in self._changed(path)]
        found += self._state.originals.stale_configs(operator)
        for top in sorted({*tops, operator.name, *SHARED_TOPS}):
            found += self._added_or_deleted(top)
        return (Stale("copy", str(one)) for one in found if not self._state.is_left_so_by_cmake(one))

    def _library(self, is_used: Callable[[str], bool]) -> Iterator[Stale]:
        def is_in_library(path: str) -> bool:
            return any(map(is_used, state.effects_of_changes.outdated_by(path, "changed").library))

        state, record, built = self._state, self._record, stamp(self._tree.library)
        # The record says nothing of the objects in a library that somebody has built again since.
        is_recorded = state.has_source_digests and record and record.library == library_mark(self._tree)
        found: dict[str, tuple[StaleKind, Change]] = {}
        if built and not is_recorded:
            newer = filter(is_in_library, self._times.newer_than(built))
            for path in filterfalse(self._times.is_left_out_by_cmake, newer):
                found[path] = (
                    "objects" if self._times.is_missed_by_make(path, built) else "library",
                    "changed",
                )
            found |= dict.fromkeys(self._times.deleted_since(built), ("objects", "deleted"))
        changes = state.changes if state.has_source_digests else {}
        for path in filter(is_in_library, changes):
            if state.effects_of_changes.outdated_by(path, changes[path]).changes_source_list:
                found[path] = "objects", changes[path]
            elif is_recorded:
                found[path] = "library", changes[path]
        for path, (kind, how) in sorted(found.items()):
            yield Stale(kind, f"{self._named(path, how)} since {self._tree.library} was built.")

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

    def _named(self, path: str, how: Change) -> str:
        return f"{os.path.normpath(self._tree.root / path)} {CHANGE_WORDS[how]}"
