"""Keeps the record of preparing true at each moment, so that no half-made tree passes for a prepared one."""

import os
from collections.abc import Iterable, Iterator, Sequence, Set

from farm.cann.prepare.force_rebuild import (
    remove_half_written,
    remove_outdated_objects,
    touch_sources_with_old_times,
)
from farm.cann.prepare.host_objects import HostObjects
from farm.cann.prepare.originals import Originals
from farm.cann.prepare.record import UNKNOWN, PrepareRecord, library_mark, ops_info_time
from farm.cann.prepare.repository import SHARED_TOPS, entries, role_of
from farm.cann.prepare.state import TreeState
from farm.cann.prepare.unit_reads import UnitReads
from farm.cann.tree import Tree
from farm.system.files import stamp

_GENERATED = ("ascendc/*", "dynamic/*.py", "config/*/*/*_binary.json")
_SYSTEM_FOLDERS = ("/usr/include", "/usr/lib")


class RecordWriter:
    def __init__(self, state: TreeState) -> None:
        """It notes the sources before they are read, so that an edit made meanwhile still counts as one."""
        self._state, self._reads, self._objects = state, state.effects.reads, HostObjects(state.tree)
        self._record = record = state.saved_record or PrepareRecord()
        # First, since the record is about to forget what has changed.
        if record.is_cut_short:
            remove_half_written(state.tree, self._objects)
        remove_outdated_objects(state, self._objects)
        self._objects.correct_dependency_files()
        touched = touch_sources_with_old_times(state, record, self._objects)
        for path, how in state.changes.items():
            record.edited.setdefault(path, record.sources.get(path, ""))
            record.pending |= dict.fromkeys(state.effects_of_changes.outdated_by(path, how).generated, path)
        record.sources = dict(state.digests)
        self._stamps = {path: state.files.stamp(path) for path in record.sources}
        self._add_sources(state.effects.host_files)
        self._stamps |= {path: stamp(state.tree.root / path) for path in touched}
        record.latest_change = max((mark.ctime for mark in self._stamps.values() if mark), default=0)
        record.toolkit = state.toolkit.mark or record.toolkit
        record.library, record.is_cut_short = [], True

    def begin_building(self) -> None:
        self._record.save(self._state.tree)

    def begin_configuring(
        self, wanted: Sequence[str], targets: Sequence[str], selection: list[str] | None
    ) -> None:
        record = self._record
        record.stage, record.targets, record.selection = "configuring", list(targets), selection
        # If cmake fails, its cache may hold the earlier options or these.
        record.cmake_args = [*record.cmake_args, *wanted]
        record.pending, record.generated, record.unmatched = {}, [], []
        record.save(self._state.tree)

    def configured(self, tree: Tree, wanted: Sequence[str]) -> None:
        # Configuring fetches opbase and its like, or checks out another commit of them.
        record, files = self._record, self._state.files.again(tree)
        self._reads = UnitReads(files, record.compiled)
        known = set(filter(files.is_in_dependency, record.sources))
        for path in known:
            del record.sources[path]
        self._add_sources({*known, *filter(files.is_in_dependency, files.listing.files)})
        record.stage, record.cmake_args, record.cache = "building", list(wanted), dict(tree.cache)
        record.save(tree)

    def failed(self, units: Set[str] | None) -> None:
        self._record.is_cut_short, self._record.failed_for = False, None if units is None else sorted(units)
        self._record.save(self._state.tree)

    def finish(self, tree: Tree) -> None:
        record = self._record
        # Of a file that was touched meanwhile, nobody knows which contents were read.
        touched = [path for path in record.sources if stamp(tree.root / path) != self._stamps[path]]
        self._note_what_was_compiled(tree)
        if not record.is_finished:
            record.unmatched = list(self._copies_left_unmatched(tree, touched))
            generated = (path for pattern in _GENERATED for path in tree.tbe.glob(pattern))
            record.generated = [str(path.relative_to(tree.root)) for path in generated]
            record.has_commands = any(tree.commands_folder(soc).exists() for soc in tree.configured_socs())
        record.sources |= dict.fromkeys(touched, UNKNOWN)
        record.stage, record.cache, record.is_cut_short = "finished", dict(tree.cache), False
        record.library, record.ops_info = library_mark(tree), ops_info_time(tree)
        record.save(tree)
        self._reads.files.save_memo()

    def _add_sources(self, paths: Iterable[str]) -> None:
        files = self._reads.files
        for path in paths:
            if path not in self._record.sources and (digest := files.digest(path)):
                self._record.sources[path], self._stamps[path] = digest, files.stamp(path)

    def _note_what_was_compiled(self, tree: Tree) -> None:
        """Compiler flags can bring in a header that no include leads farm to."""
        record, objects = self._record, HostObjects(tree)
        folders = [str(tree.build), *_SYSTEM_FOLDERS, *filter(None, [self._state.toolkit_home])]
        skipped = tuple(
            f"{os.path.relpath(one, tree.root)}/" for one in (*folders, *map(os.path.realpath, folders))
        )
        for path, written in objects.times.items():
            if record.is_finished and written == self._objects.times.get(path):
                continue
            source, *read = objects.read_for(path) or [""]
            if role_of(source) and source in record.sources:
                unknown = set(read) - self._reads.graph.reached_from([source])
                if found := {
                    one for one in unknown if not one.startswith(skipped) and self._reads.files.is_file(one)
                }:
                    record.compiled[source] = sorted({*record.compiled.get(source, ()), *found})
                    self._add_sources(found)

    def _copies_left_unmatched(self, tree: Tree, touched: Sequence[str]) -> Iterator[str]:
        """Those that differ from what farm expects, although their originals stayed as they were."""
        originals = Originals(tree, judges_every_folder=True)
        for top in {*SHARED_TOPS, *(entry.name for entry in entries(f"{tree.tbe}/ascendc"))}:
            configs = (one for soc in tree.configured_socs() for one in originals.config_mismatches(top, soc))
            for copy, original, how in (*originals.mismatches_in(top), *configs):
                path = os.path.relpath(original, tree.root)
                has_changed = any(f"{one}/".startswith(f"{path}/") for one in touched)
                if not has_changed and (how == "deleted" or path in self._record.sources):
                    yield str(copy.relative_to(tree.root))
