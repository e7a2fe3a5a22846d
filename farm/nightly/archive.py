"""The archive: a folder for each run, and `latest`, which names the last one that succeeded."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from farm.errors import InputError
from farm.system.files import lock_file, remove_tree, write_atomically

MARK = ".farm-run.json"


class Mark(BaseModel):
    """Says that farm wrote a folder. It holds the name, so that a renamed or copied run is the user's."""

    version: Literal[1] = 1
    name: str
    number: int


@dataclass(frozen=True, order=True)
class ArchivedRun:
    number: int
    folder: Path

    @property
    def name(self) -> str:
        return self.folder.name

    def log(self, name: str) -> Path:
        return self.folder / "logs" / f"{name}.log"


class Archive:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._latest = folder / "latest"

    @contextlib.contextmanager
    def held(self, waiting_for: Callable[[str], None]) -> Iterator[None]:
        lock = lock_file(self.folder / ".farm-lock", f"the nightly in process {os.getpid()}", waiting_for)
        try:
            if self._latest.exists() and not self._latest.is_symlink():
                raise InputError(f"{self._latest} is not a symbolic link, and a nightly needs one. Move it.")
            yield
        finally:
            os.close(lock)

    def runs(self) -> list[ArchivedRun]:
        """Newest first, by number, since a clock can be set back."""
        return sorted(filter(None, map(_run_in, self.folder.iterdir())), reverse=True)

    def begin_run(self) -> ArchivedRun:
        numbers = itertools.count(max((run.number for run in self.runs()), default=0) + 1)
        runs = (
            ArchivedRun(number, self.folder / f"{time.strftime('%Y-%m-%d')}_{number:04}")
            for number in numbers
        )
        run = next(run for run in runs if not os.path.lexists(run.folder))
        write_atomically(run.folder / MARK, Mark(name=run.name, number=run.number).model_dump_json().encode())
        return run

    def point_latest_at(self, run: ArchivedRun) -> None:
        draft = self.folder / ".farm-latest"
        draft.unlink(missing_ok=True)
        draft.symlink_to(run.name)
        draft.replace(self._latest)

    def prune(self, keep: int) -> None:
        for run in self.runs()[keep:]:
            if run.folder.resolve() != self._latest.resolve():
                # The mark goes last, so that a run which is only half removed is pruned again.
                for part in run.folder.iterdir():
                    if part.is_dir() and not part.is_symlink():
                        remove_tree(part)
                remove_tree(run.folder)


def _run_in(folder: Path) -> ArchivedRun | None:
    try:
        mark = Mark.model_validate_json((folder / MARK).read_bytes())
    except (OSError, ValidationError):
        return None
    return ArchivedRun(mark.number, folder) if mark.name == folder.name and not folder.is_symlink() else None
