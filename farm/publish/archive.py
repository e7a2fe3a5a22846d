"""The archive: a folder for each run, and `latest`, which names the last one that succeeded."""

import contextlib
import os
import time
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path

from farm.errors import InputError
from farm.publish import old_formats
from farm.publish.folder import Folder
from farm.publish.locks import Say
from farm.publish.manifest import Entry, RunName, entry_path, relative_source
from farm.publish.run import NO_ROOM, Run, read_run, writing_to_archive
from farm.publish.staging import staging_in
from farm.store.journals import RUN_NAME
from farm.system.files import write_atomically
from farm.system.removal import remove_tree

LAST_RUN = "last-run"
# `latest`, and the one to roll back to.
GREEN_RUNS_KEPT = 2


class Archive:
    """The runs of one nightly file in an archive. Those of any other file are left alone."""

    def __init__(self, folder: Path, file: Path, trees: Collection[str]) -> None:
        self.folder, self._own, self._latest = folder, Folder(folder), folder / "latest"
        self._file, self._trees = relative_source(folder, file.resolve()), sorted(trees)

    @contextlib.contextmanager
    def held(self, say: Say) -> Iterator[None]:
        with self._own.lock(f"the nightly in process {os.getpid()}", say):
            if self._latest.exists() and not self._latest.is_symlink():
                raise InputError(f"{self._latest} is not a symbolic link, and a nightly needs one. Move it.")
            for run in self.runs():
                old_formats.migrate_run(run.folder, run.save)
            yield

    def runs(self) -> list[Run]:
        """Newest first, by number, since a clock can be set back."""
        return list(filter(self._is_own, self._all_runs()))

    def other_files(self) -> set[str]:
        """The other nightly files whose runs are here too."""
        others = {run.entry.source for run in self._all_runs() if run.entry.source and not self._is_own(run)}
        return set(
            filter(os.path.exists, (os.path.normpath(self.folder.resolve() / file) for file in others))
        )

    def begin_run(self, keep: int) -> Run:
        """Pruning comes first, since it needs no room and may make some."""
        self.prune(keep)
        with writing_to_archive(self.folder):
            try:
                return self._begin()
            except OSError as error:
                if error.errno not in NO_ROOM:
                    raise
            # Tonight's run would push that one out anyway.
            self.prune(keep - 1)
            return self._begin()

    def point_latest_at(self, folder: Path) -> None:
        with staging_in(self.folder) as staging:
            staging.new.mkdir(parents=True)
            (staging.new / "latest").symlink_to(folder.name)
            staging.swap([], [], ["latest"])

    def prune(self, keep: int) -> None:
        """Removes old runs. It keeps `keep` finished ones, as many newer unfinished ones, and two green."""
        runs = self.runs()
        finished = [run for run in runs if run.is_finished]
        oldest = finished[keep].identity.number if len(finished) > keep else 0
        others = [run for run in runs if not run.is_finished and run.identity.number > oldest]
        greens = [run for run in finished if run.is_green]
        kept = {run.name for run in (*finished[:keep], *others[:keep], *greens[:GREEN_RUNS_KEPT])}
        for run in runs:
            if run.name not in kept and run.folder.resolve() != self._latest.resolve():
                run.remove()

    def last_green(self) -> Run | None:
        """A run that was renamed counts here, if `latest` still names it."""
        runs = filter(None, (self._read(self._latest.resolve()), *self.runs()))
        return next((run for run in runs if run.is_green and self._is_own(run)), None)

    def _begin(self) -> Run:
        runs = list(filter(None, map(self._read, self.folder.iterdir())))
        # A number is used up even if its run has been renamed or removed.
        last = self._own.entry(LAST_RUN) or Entry()
        used = [mark.name for mark in (last.run, *(run.identity for run in runs)) if mark] + os.listdir(
            self.folder
        )
        used += [os.readlink(self._latest)] if self._latest.is_symlink() else []
        number = 1 + max((int(found[1]) for name in used if (found := RUN_NAME.fullmatch(name))), default=0)
        mark = RunName(name=f"{time.strftime('%Y-%m-%d')}_{number:04}", number=number, trees=self._trees)
        run = Run(self.folder / mark.name, Entry(source=self._file, run=mark), mark)
        write_atomically(entry_path(self.folder, LAST_RUN), run.entry.encode())
        self._follow_renamed_latest(runs)
        try:
            run.save()
        except OSError:
            remove_tree(run.folder)
            raise
        return run

    def _follow_renamed_latest(self, runs: list[Run]) -> None:
        if self._latest.is_symlink() and not self._latest.exists():
            for run in [run for run in runs if run.identity.name == os.readlink(self._latest)][:1]:
                self.point_latest_at(run.folder)

    def _read(self, folder: Path) -> Run | None:
        return read_run(folder, self._file, self._trees)

    def _all_runs(self) -> list[Run]:
        runs = [
            run for run in map(self._read, self.folder.iterdir()) if run and run.identity.name == run.name
        ]
        return sorted(runs, key=lambda run: -run.identity.number)

    def _is_own(self, run: Run) -> bool:
        """A file that has moved, as a CI workspace does, or was renamed, is known by its trees."""
        file, trees = run.entry.source, run.identity.trees
        if file == self._file:
            return True
        is_gone = self._is_new_here and not (self.folder.resolve() / file).exists()
        has_same_trees = trees == self._trees or not set(trees).isdisjoint(self._trees)
        return is_gone and has_same_trees and (bool(trees) or Path(file).name == Path(self._file).name)

    @cached_property
    def _is_new_here(self) -> bool:
        """A file that already has runs here has not moved, so a file that is gone was another."""
        return all(run.entry.source != self._file for run in self._all_runs())
