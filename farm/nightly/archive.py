"""The archive: a folder for each run, and `latest`, which names the last one that succeeded."""

import contextlib
import errno
import os
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal
from xml.sax.saxutils import escape

from pydantic import BaseModel, ValidationError

from farm.errors import FarmError, InputError
from farm.nightly.manifest import Manifest, read_manifest
from farm.store.journals import RUN_MARK, RUN_NAME
from farm.system import host
from farm.system.files import as_text, lock_file, write_atomically
from farm.system.removal import remove_tree
from farm.system.text import size

# What farm writes into a run when the night has ended.
RUN_FILES = (
    "journal.json",
    "junit.xml",
    "manifest.json",
    "report.html",
    "results.json",
    "summary.json",
    "summary.txt",
    "trace.json",
)
LAST_NAME = ".farm-last-run"
# `latest`, and the one to roll back to.
GREEN_RUNS_KEPT = 2
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


class Mark(BaseModel):
    """Says that farm wrote a folder. It holds the name, so that a renamed or copied run is the user's."""

    version: Literal[1] = 1
    name: str
    number: int
    # The nightly file, relative to the archive, and the names of its trees. The first release noted neither.
    file: str | None = None
    trees: list[str] = []


@dataclass(frozen=True)
class ArchivedRun:
    folder: Path
    mark: Mark

    @property
    def name(self) -> str:
        return self.folder.name

    @cached_property
    def manifest(self) -> Manifest | None:
        return read_manifest(self.folder)

    @property
    def is_finished(self) -> bool:
        return bool(self.manifest and self.manifest.is_finished)

    @property
    def is_green(self) -> bool:
        return bool(self.is_finished and self.manifest and self.manifest.state == "built")

    def log(self, name: str) -> Path:
        return self.folder / "logs" / f"{name}.log"


class Archive:
    """As one nightly file sees it. The runs of any other are left alone."""

    def __init__(self, folder: Path, file: Path, trees: Collection[str]) -> None:
        self.folder = folder
        self._file, self._trees = as_text(os.path.relpath(file.resolve(), folder.resolve())), sorted(trees)
        self._file_name, self._latest = file.name, folder / "latest"

    @contextlib.contextmanager
    def held(self, waiting_for: Callable[[str], None]) -> Iterator[None]:
        with self.writing():
            lock = lock_file(self.folder / ".farm-lock", f"the nightly in process {os.getpid()}", waiting_for)
        try:
            if self._latest.exists() and not self._latest.is_symlink():
                raise InputError(f"{self._latest} is not a symbolic link, and a nightly needs one. Move it.")
            yield
        finally:
            os.close(lock)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            is_elsewhere = error.filename and not Path(os.fsdecode(error.filename)).is_relative_to(
                self.folder
            )
            if is_elsewhere and error.errno not in _NO_ROOM:
                raise
            raise FarmError(
                f"Cannot write to the archive {self.folder}: {error.strerror}. {self._fix(error)}"
            ) from error

    def runs(self) -> list[ArchivedRun]:
        """Newest first, by number, since a clock can be set back."""
        return list(filter(self._is_own, self._all_runs()))

    def other_files(self) -> set[str]:
        """The other nightly files whose runs are here too."""
        others = {run.mark.file for run in self._all_runs() if run.mark.file and not self._is_own(run)}
        return set(
            filter(os.path.exists, (os.path.normpath(self.folder.resolve() / file) for file in others))
        )

    def begin_run(self, keep: int) -> ArchivedRun:
        """Pruning comes first, since it needs no room and may make some."""
        self.prune(keep)
        with self.writing():
            try:
                return self._begin()
            except OSError as error:
                if error.errno not in _NO_ROOM:
                    raise
            # Tonight's run would push that one out anyway.
            self.prune(keep - 1)
            return self._begin()

    def point_latest_at(self, folder: Path) -> None:
        draft = self.folder / ".farm-latest"
        draft.unlink(missing_ok=True)
        draft.symlink_to(folder.name)
        draft.replace(self._latest)

    def prune(self, keep: int) -> None:
        """Finished nights count. The others go when they are older than those, or are too many themselves."""
        runs = self.runs()
        finished = [run for run in runs if run.is_finished]
        oldest = finished[keep].mark.number if len(finished) > keep else 0
        others = [run for run in runs if not run.is_finished and run.mark.number > oldest]
        greens = [run for run in finished if run.is_green]
        kept = {run.name for run in (*finished[:keep], *others[:keep], *greens[:GREEN_RUNS_KEPT])}
        for run in runs:
            if run.name not in kept and run.folder.resolve() != self._latest.resolve():
                # The mark goes last, so that a run which is only half removed is pruned again.
                for part in sorted(run.folder.iterdir(), key=lambda part: part.name == RUN_MARK):
                    remove_tree(part)
                remove_tree(run.folder)

    def _begin(self) -> ArchivedRun:
        marks = {folder: mark for folder in self.folder.iterdir() if (mark := _mark_in(folder))}
        # A number is used up even if its run has been renamed or removed.
        used = [mark.name for mark in marks.values()] + os.listdir(self.folder)
        for link in (self._latest, self.folder / LAST_NAME):
            with contextlib.suppress(OSError):
                used.append(os.readlink(link) if link.is_symlink() else link.read_text())
        number = 1 + max((int(found[1]) for name in used if (found := RUN_NAME.fullmatch(name))), default=0)
        name = f"{time.strftime('%Y-%m-%d')}_{number:04}"
        write_atomically(self.folder / LAST_NAME, name.encode())
        self._follow_renamed_latest(marks)
        mark = Mark(name=name, number=number, file=self._file, trees=self._trees)
        try:
            write_atomically(self.folder / name / RUN_MARK, mark.model_dump_json().encode())
        except OSError:
            remove_tree(self.folder / name)
            raise
        return ArchivedRun(self.folder / name, mark)

    def _follow_renamed_latest(self, marks: dict[Path, Mark]) -> None:
        if self._latest.is_symlink() and not self._latest.exists():
            for folder in [
                folder for folder, mark in marks.items() if mark.name == os.readlink(self._latest)
            ][:1]:
                self.point_latest_at(folder)

    def last_green(self) -> ArchivedRun | None:
        """A run that was renamed counts here, if `latest` still names it."""
        folder = self._latest.resolve()
        latest = [ArchivedRun(folder, mark)] if (mark := _mark_in(folder)) else []
        return next((run for run in (*latest, *self.runs()) if run.is_green and self._is_own(run)), None)

    def _all_runs(self) -> list[ArchivedRun]:
        marks = ((folder, _mark_in(folder)) for folder in self.folder.iterdir())
        runs = [ArchivedRun(folder, mark) for folder, mark in marks if mark and mark.name == folder.name]
        return sorted(runs, key=lambda run: -run.mark.number)

    def _is_own(self, run: ArchivedRun) -> bool:
        """A file that has moved, as a CI workspace does, or was renamed, is known by its trees."""
        file, trees = run.mark.file, run.mark.trees
        if file is None:
            trees = [cell.tree for cell in run.manifest.cells] if run.manifest else self._trees
            may_be_this = not run.manifest or _was_made_by(run, self._file_name)
        else:
            is_gone = self._is_new_here and not (self.folder.resolve() / file).exists()
            may_be_this = is_gone and (bool(trees) or Path(file).name == Path(self._file).name)
        return file == self._file or (
            may_be_this and (trees == self._trees or not set(trees).isdisjoint(self._trees))
        )

    @cached_property
    def _is_new_here(self) -> bool:
        """A file that already has runs here has not moved, so a file that is gone was another."""
        return all(run.mark.file != self._file for run in self._all_runs())

    def _fix(self, error: OSError) -> str:
        if error.errno not in _NO_ROOM:
            return "Check its owner and its permissions."
        disk = next(
            path for path in (self.folder.resolve(), *self.folder.resolve().parents) if os.path.ismount(path)
        )
        return f"The disk at {disk} has {size(host.free_disk(disk))} free. Make room there, or lower `keep`."


def _mark_in(folder: Path) -> Mark | None:
    with contextlib.suppress(OSError, ValidationError):
        return None if folder.is_symlink() else Mark.model_validate_json((folder / RUN_MARK).read_bytes())
    return None


def _was_made_by(run: ArchivedRun, file_name: str) -> bool:
    """The first release wrote the nightly file's name only into its reports."""
    with contextlib.suppress(OSError), open(run.folder / "junit.xml", encoding="utf-8") as report:
        return f' name="farm nightly {escape(file_name)}"' in report.read(1000)
    return False
