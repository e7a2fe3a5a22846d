"""Does the work of preparing with a repository's own cmake, and keeps the record of it.

Most of upstream's rules depend on a stamp file and not on their inputs, so building the targets again only
copies sources and rebuilds the tiling library. The rest is deleted and made anew when its sources change.
"""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from farm.cann.prepare.copies import copy_again, remove_generated
from farm.cann.prepare.host_objects import HostObjects
from farm.cann.prepare.originals import Originals
from farm.cann.prepare.record import RECORD_NAME, UNKNOWN, PrepareRecord, library_mark, ops_info_time
from farm.cann.prepare.repository import entries, is_header, role_of
from farm.cann.prepare.source_files import SourceFiles
from farm.cann.prepare.state import TreeState
from farm.cann.prepare.targets import COMMANDS_TARGET, build_commands, target_names
from farm.cann.prepare.work import Work
from farm.cann.tree import CMAKE_CACHE, Tree, open_tree
from farm.system.files import stamp, write_atomically

# It runs a command in a folder, and raises if that fails.
Run = Callable[[Sequence[str], Path], None]


class CmakeRun:
    def __init__(self, state: TreeState, profile: str | None, jobs: int, run: Run) -> None:
        self._state, self._tree, self._profile, self._jobs, self._run = state, state.tree, profile, jobs, run
        self._record = state.last_record or PrepareRecord()
        self._objects = HostObjects(state.tree)
        self._stamps = {path: state.files.stamp(path) for path in state.digests}

    def configure(
        self,
        arguments: Sequence[str],
        wanted: Sequence[str],
        targets: Sequence[str],
        selection: list[str] | None,
    ) -> None:
        """`wanted` are those of the arguments that come from the toolkit's path and from the settings."""
        self._begin()
        self._follow_move()
        tree, record = self._tree, self._record
        # First, so that at no moment does a half-made tree pass for a prepared one. If cmake fails, its
        # cache may hold the earlier options or these.
        record.stage, record.targets, record.selection = "configuring", list(targets), selection
        record.cmake_args, record.pending, record.generated = [*record.cmake_args, *wanted], {}, []
        record.unmatched = []
        record.save(tree)
        # With fewer objects and none newer, make would keep the library.
        generated = [
            *tree.tbe.iterdir(),
            tree.build / "autogen",
            *tree.build.glob("binary/*/gen"),
            tree.library,
        ]
        for path in generated:
            if path.name != RECORD_NAME:
                remove_generated(path)
        command = ["cmake", "-S", str(tree.root), "-B", str(tree.build), "--no-warn-unused-cli", *arguments]
        self._run(command, tree.root)
        self._tree = open_tree(tree.root, self._profile)
        self._look_at_downloads()
        record.stage, record.cmake_args, record.cache = "building", list(wanted), dict(self._tree.cache)
        record.save(tree)
        self._build_and_finish(targets)

    def update(self, work: Work) -> None:
        """For a tree that needs no configuring."""
        copy_again(work.copies)
        for soc in self._tree.configured_socs() if work.outdates_commands else ():
            remove_generated(self._tree.output_root(soc) / "opc_cmd")
        if work.targets:
            self._begin()
            self._record.save(self._tree)
            self._build_and_finish(work.targets)

    def _begin(self) -> None:
        """Notes the sources before they are read, so that an edit made meanwhile still counts as one."""
        state, record = self._state, self._record
        self._remove_objects_that_make_would_keep()
        self._touch_what_make_would_miss()
        for path, how in state.changes.items():
            record.edited.setdefault(path, record.sources.get(path, ""))
            record.pending |= dict.fromkeys(state.effects_of_changes.outdated_by(path, how).generated, path)
        record.sources = dict(state.digests)
        self._note_sources(state.files, state.effects.host_files)
        record.latest_change = max((mark.ctime for mark in self._stamps.values() if mark), default=0)
        record.toolkit, record.library = state.toolkit.mark or record.toolkit, []

    def _note_sources(self, files: SourceFiles, paths: set[str]) -> None:
        for path in paths - self._record.sources.keys():
            if digest := files.digest(path):
                self._record.sources[path], self._stamps[path] = digest, files.stamp(path)

    def _remove_objects_that_make_would_keep(self) -> None:
        """An installer keeps its files' old times. And a new header may hide the one that was read."""
        state, toolkit, installed = self._state, self._state.toolkit.mark, self._state.toolkit.installed
        headers = (path for path, how in state.changes.items() if how == "added" and is_header(path))
        new_names = {os.path.basename(path) for path in headers if path in state.effects.host_files}
        for path, written in self._objects.times.items():
            if self._record.sources:
                has_old_toolkit = toolkit not in ("", self._record.toolkit)
            else:
                has_old_toolkit = installed is not None and installed.ctime > written
            read = self._objects.read_for(path) if new_names else ()
            if has_old_toolkit or not new_names.isdisjoint(map(os.path.basename, read)):
                remove_generated(Path(path))

    def _touch_what_make_would_miss(self) -> None:
        """A file may come with an old time, as from `cp -p`, `mv` or `tar`.

        One that has its recorded contents again counts too, as make may have been run in between.
        """
        state, root, times = self._state, self._tree.root, self._objects.times.values()
        since = self._record.latest_change if self._record.sources else min(times, default=0)
        newest = max(library_mark(self._tree)[1], *times, 0)
        for path in () if self._tree.former_root else state.effects.library_files:
            mark = state.files.stamp(path)
            is_suspect = mark and (path in state.changes or mark.ctime > max(since, mark.mtime))
            if mark and is_suspect and mark.mtime <= newest:
                with contextlib.suppress(FileNotFoundError):
                    os.utime(root / path)
                self._stamps[path] = stamp(root / path)

    def _follow_move(self) -> None:
        """cmake refuses a cache that names another folder, and its makefiles would build in that one."""
        if former := self._tree.former_root:
            root = self._tree.root
            whole_path = re.compile(re.escape(os.fsencode(former)) + rb"(?=[/;\s]|$)")
            for cache in (root / CMAKE_CACHE, *root.glob("build/_deps/*/CMakeCache.txt")):
                write_atomically(cache, whole_path.sub(lambda _: os.fsencode(root), cache.read_bytes()))
            self._tree = open_tree(root, self._profile)

    def _look_at_downloads(self) -> None:
        """Configuring fetches opbase and its like, or checks out another commit of them."""
        files, sources = self._state.files.again(self._tree), self._record.sources
        known = {path for path in sources if files.is_in_dependency(path)}
        for path in known:
            del sources[path], self._stamps[path]
        self._note_sources(files, known | set(filter(files.is_in_dependency, files.listing.files)))

    def _build_and_finish(self, targets: Sequence[str]) -> None:
        build_targets(self._tree, targets, self._tree.configured_socs(), self._jobs, self._run)
        tree, record = open_tree(self._tree.root, self._profile), self._record
        # Of a file that was touched meanwhile, nobody knows which contents were read.
        touched = [path for path in record.sources if stamp(tree.root / path) != self._stamps[path]]
        self._note_what_was_compiled()
        if record.stage != "finished":
            record.unmatched = list(self._unmatched(tree, set(touched)))
            products = ("ascendc/*", "dynamic/*.py", "config/*/*/*_binary.json")
            record.generated = [
                str(one.relative_to(tree.root)) for glob in products for one in tree.tbe.glob(glob)
            ]
            record.has_commands = any(tree.build.glob("binary/*/bin/opc_cmd"))
        record.stage, record.sources = "finished", record.sources | dict.fromkeys(touched, UNKNOWN)
        record.cache, record.library = dict(tree.cache), library_mark(tree)
        record.ops_info = ops_info_time(tree)
        record.save(tree)

    def _note_what_was_compiled(self) -> None:
        """Compiler flags can bring in a header that no include leads farm to."""
        state, record, objects = self._state, self._record, HostObjects(self._tree)
        elsewhere = (self._tree.build, "/usr/include", "/usr/lib", state.toolkit_home or self._tree.build)
        places = {
            os.path.relpath(one, self._tree.root)
            for path in elsewhere
            for one in (path, os.path.realpath(path))
        }
        skipped = tuple(f"{place}/" for place in places)
        for path, written in objects.times.items():
            is_new = written != self._objects.times.get(path) or record.stage != "finished"
            source, *read = (objects.read_for(path) if is_new else []) or [""]
            if role_of(source) and source in record.sources:
                found = state.effects.graph.reached_from([source])
                unknown = {one for one in read if one not in found and not one.startswith(skipped)}
                if unknown := {*filter(state.files.is_file, unknown)}:
                    record.compiled[source] = sorted({*record.compiled.get(source, ()), *unknown})
                    self._note_sources(state.files, unknown)

    def _unmatched(self, tree: Tree, touched: set[str]) -> Iterator[str]:
        """Not those whose originals came, went or changed while cmake ran."""
        originals = Originals(tree, judges_every_folder=True)
        for top in entries(f"{tree.tbe}/ascendc"):
            configs = (one for soc in tree.configured_socs() for one in originals.config_mismatches(top.name, soc))
            for copy, original, how in (*originals.mismatches_in(top.name), *configs):
                path = os.path.relpath(original, tree.root)
                has_changed = any(f"{one}/".startswith(f"{path}/") for one in touched)
                if not has_changed and (how == "deleted" or path in self._record.sources):
                    yield str(copy.relative_to(tree.root))


def build_targets(tree: Tree, targets: Sequence[str], socs: Sequence[str], jobs: int, run: Run) -> None:
    names = target_names(tree, targets, socs)
    for name in names:
        if name.startswith(COMMANDS_TARGET):
            # Upstream adds to its command lists, and never takes a line out.
            remove_generated(tree.output_root(name.removeprefix(COMMANDS_TARGET)) / "opc_cmd")
    for command in build_commands(tree, names, jobs):
        run(command, tree.build)
