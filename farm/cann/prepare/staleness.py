"""Finds what in a prepared tree is older than its sources: copies, generated files and the tiling library."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from farm.cann.plan.ops_info import OpsInfo
from farm.cann.plan.plan import Operator, Plan
from farm.cann.prepare.awk import script_that_awk_fails
from farm.cann.prepare.host_objects import HostObjects
from farm.cann.prepare.originals import CHANGE_WORDS, Mismatch
from farm.cann.prepare.record import SELECTING_OPTIONS, library_mark
from farm.cann.prepare.repository import Role, is_header, role_of
from farm.cann.prepare.state import TreeState
from farm.cann.prepare.units import SHARED
from farm.errors import first_few
from farm.system.files import FileStamp, Stamp, modified_at, read_file, stamp
from farm.system.git import Change

# "rules" is what a change to cmake's own files may have outdated: anything that is generated.
# "objects" is a library that running make again would not cure.
StaleKind = Literal["copy", "generated", "rules", "library", "objects"]
SECOND = 10**9
# Copying or unpacking a tree gives each file a new ctime, in any order.
COPYING_TAKES = 600 * SECOND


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
        self._changed = cache(lambda path: state.originals.changed([path]))
        self._added_or_deleted = cache(lambda top: list(state.originals.added_or_deleted(top)))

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
        if not self._state.is_recorded:
            yield from self._deleted_operators(plan)
            yield from self._lost_options(plan)
        planned = {self._state.units.unit_of(one.type, one.name) or one.name for one in plan.operators}
        yield from self.of_products(
            lambda unit: plan.complete or unit in planned or plan.would_select(unit),
            [tree.ops_info(plan.soc), *(operator.script for operator in plan.operators)],
        )

    def of_products(self, selects: Callable[[str], bool], generated: Sequence[Path]) -> Iterator[Stale]:
        """The toolkit, the library, and what is generated for the units that are selected or needed."""
        state, effects = self._state, self._state.effects_of_changes
        oldest = min(filter(None, map(stamp, generated)), key=lambda mark: mark.mtime, default=None)
        yield from self._toolkit(oldest)
        needed = cache(lambda: effects.needed_for(filter(selects, effects.units.operators)))

        def is_used(unit: str) -> bool:
            if unit == SHARED:
                return state.can_generate
            return state.is_configured(unit) and (selects(unit) or unit in needed())

        changes = state.changes if state.is_recorded else self._newer_than(oldest)
        outdating = {
            p: how for p, how in changes.items() if any(map(is_used, effects.outdated_by(p, how).generated))
        }
        pending = self._record.pending.items() if self._record else ()
        outdating |= {path: "changed" for unit, path in pending if is_used(unit)}
        for path, how in outdating.items():
            kind: StaleKind = "rules" if role_of(path) is Role.RULE else "generated"
            yield Stale(kind, f"{self._named(path, how)} since the ops-info and scripts were generated.")
        yield from self._library()

    def of_copies(self, operator: Operator, paths: Collection[str]) -> Iterator[Stale]:
        """`paths` are what the operator's compiles read."""
        tops = {path.removeprefix(self._ascendc).partition("/")[0] for path in paths}
        found: list[Mismatch] = [one for path in sorted(paths) for one in self._changed(path)]
        found += self._state.originals.stale_configs(operator)
        for top in sorted({*tops, operator.name, "common", "inc"}):
            found += self._added_or_deleted(top)
        return (Stale("copy", str(one)) for one in found if not self._state.is_left_so_by_cmake(one))

    def _toolkit(self, generated: Stamp) -> Iterator[Stale]:
        state, toolkit = self._state, self._state.toolkit
        if self._record and state.is_recorded:
            has_changed = toolkit.mark not in ("", self._record.toolkit)
        else:
            products = (generated, stamp(self._tree.library))
            has_changed = any(_is_newer(toolkit.installed, product) for product in products)
        if has_changed:
            yield Stale(
                "objects", f"The toolkit {state.toolkit_home} has changed since the tree was prepared."
            )

    def _library(self) -> Iterator[Stale]:
        state, built = self._state, stamp(self._tree.library)
        # The record says nothing of the objects in a library that somebody has built again since.
        is_recorded = state.is_recorded and self._record and self._record.library == library_mark(self._tree)
        found: dict[str, tuple[StaleKind, Change]] = {}
        if built and not is_recorded:
            compiled = cache(HostObjects(self._tree).ever_read)
            for path in filter(self._is_in_library, self._newer_than(built)):
                has_old_time = modified_at(self._tree.root / path) <= built.mtime
                found[path] = "objects" if has_old_time and path in compiled() else "library", "changed"
            found |= dict.fromkeys(self._deleted_since(built, compiled), ("objects", "deleted"))
        for path, how in state.changes.items() if state.is_recorded else ():
            if self._is_in_library(path):
                if state.effects_of_changes.outdated_by(path, how).changes_source_list:
                    found[path] = "objects", how
                elif is_recorded:
                    found[path] = "library", how
        for path, (kind, how) in sorted(found.items()):
            yield Stale(kind, f"{self._named(path, how)} since {self._tree.library} was built.")

    def _is_in_library(self, path: str) -> bool:
        readers = self._state.effects_of_changes.outdated_by(path, "changed").library
        return any(map(self._state.is_configured, readers))

    def _newer_than(self, product: Stamp) -> dict[str, Change]:
        files = self._state.files
        paths = sorted(self._state.effects.host_files)
        return {path: "changed" for path in paths if _is_newer(files.stamp(path), product)}

    def _deleted_since(self, built: FileStamp, compiled: Callable[[], set[str]]) -> Iterator[str]:
        """Deleting a file changes its folder's time. Lists of what was compiled can be long out of date."""
        files, root = self._state.files, self._tree.root
        parents = {path.rpartition("/")[0] for path in files.listing.files}
        folders = {folder[:end] for folder in parents for end, c in enumerate(f"{folder}/") if c == "/"}
        # One that has lost its last file is not listed.
        folders |= {
            f"{folder}/{part}" for folder in folders for part in ("op_host", "src") if "/op_" not in folder
        }
        if not any(_is_newer(files.stamp(folder), built) for folder in folders):
            return
        for path in compiled():
            is_source = role_of(path) is Role.LIBRARY or is_header(path)
            if is_source and not path.startswith(f"{self._tree.build_name}/") and not files.stamp(path):
                folder = next(filter(None, map(stamp, (root / path).parents)))
                if _is_newer(folder, built) and (
                    not path.startswith("../") or os.path.dirname(path) in folders
                ):
                    yield path

    def _deleted_operators(self, plan: Plan) -> Iterator[Stale]:
        folders = self._state.originals.operator_folders
        if folders and self._state.can_generate and not self._tree.is_on("MODULE_EXT"):
            for operator in plan.operators:
                copy = self._tree.tbe / "ascendc" / operator.name
                if operator.name not in folders and copy.is_dir():
                    yield Stale(
                        "generated", f"The operator {operator.name} was deleted, but {copy} is still there."
                    )

    def _lost_options(self, plan: Plan) -> Iterator[Stale]:
        failed_script = cache(lambda: script_that_awk_fails(self._state))
        for operator in plan.operators if self._state.can_generate else ():
            options = self._state.effects.compile_options_of(operator.type, plan.soc)
            is_lost = options and not any(os.fsencode(one) in read_file(operator.script) for one in options)
            if is_lost and failed_script():
                yield Stale(
                    "generated",
                    f"{operator.script} lacks its compile options, because {failed_script()} needs GNU awk. "
                    "Install gawk.",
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

    def _named(self, path: str, how: Change) -> str:
        return f"{os.path.normpath(self._tree.root / path)} {CHANGE_WORDS[how]}"


def _is_newer(source: Stamp, product: Stamp) -> bool:
    """Only its ctime shows a file that came with an old time."""
    if not (source and product):
        return False
    was_copied = product.ctime > product.mtime + SECOND // 10
    return source.mtime > product.mtime or source.ctime > product.ctime + COPYING_TAKES * was_copied
