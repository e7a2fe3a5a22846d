"""The folder that receives jobs' outputs and logs. Each job's folder changes whole or not at all.

Under `.farm/`, it has a lock, a staging folder, and a note for each folder that farm wrote.
"""

import contextlib
import os
import time
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from farm.action import File, digest_of
from farm.errors import FarmError, InputError
from farm.journal import Delivery
from farm.store.checkout import Checkout, has_contents, swap_in
from farm.store.store import Store
from farm.store.write_order import WriteOrder
from farm.system.files import as_text, lock_file, remove_tree, write_atomically

LOG_FOLDER = "job_logs"
NOTES = ".farm/jobs"


class Note(BaseModel):
    version: Literal[1] = 1
    # The job file, relative to the output folder, so that it still holds when both are moved.
    file: str


def is_output_folder(path: str) -> bool:
    return os.path.isdir(f"{path}/{NOTES}")


class JobOutput:
    def __init__(self, path: Path, job_file: Path, store: Store) -> None:
        self.path = path
        self._job_file = job_file
        self._store = store
        self._note = Note(file=as_text(os.path.relpath(job_file, path.resolve())))
        self._orders: dict[str, WriteOrder] = {}
        self._staging = path / ".farm/job-staging"

    def open(self, names: Collection[str]) -> None:
        """Refuses a folder in which these jobs would replace something that is not theirs."""
        if self.path.resolve() == self._job_file.parent:
            raise InputError(f"{self.path} holds the job file and its inputs. Choose another --output.")
        for name in names:
            self._check_owner(name)
            self._orders[name] = WriteOrder(
                self.path / f".farm/job-order/{name}.json", self._note.file, time.time()
            )
        with self._writing():
            (self.path / NOTES).mkdir(exist_ok=True)

    def has_files(self, name: str) -> bool:
        return any(files for _, _, files in os.walk(self.path / name))

    def has_later(self, name: str) -> bool:
        """Whether a run that read its inputs after this one has published the job."""
        self._orders[name].load()
        return self._orders[name].has_later(name) and (self.path / name).exists()

    def publish(self, name: str, files: Mapping[str, File], folders: Collection[str]) -> Delivery:
        """Makes the job's folder hold just these, unless a later run has filled it."""
        place, checkout = self.path / name, Checkout(files, folders, with_modes=True)
        with self._writing():
            self._check_owner(name)
            if self.has_later(name):
                return "kept_previous"
            if self._note_of(name) != self._note:
                write_atomically(self._note_path(name), self._note.model_dump_json().encode())
            if not (current := checkout.is_at(place)):
                swap_in(checkout.stage(self._store, self._staging), place, self._staging)
            self._orders[name].note(name)
            self._orders[name].save()
        return "unchanged" if current else "published"

    def keep_log(self, step: str, text: str) -> None:
        path, data = self.path / LOG_FOLDER / f"{step}.log", text.encode(errors="backslashreplace")
        if not has_contents(path, File(digest=digest_of(data))):
            with self._writing():
                write_atomically(path, data)

    def _check_owner(self, name: str) -> None:
        place, fix = self.path / name, "Move it away, rename the job, or choose another --output."
        if not os.path.lexists(place):
            return
        note = self._note_of(name)
        if note is None or place.is_symlink() or not place.is_dir():
            raise InputError(f"The job {name!r} would replace {place}, which farm did not write. {fix}")
        if note != self._note and (other := self.path.resolve() / note.file).exists():
            raise InputError(f"{place} holds the outputs of a job of {os.path.normpath(other)}. {fix}")

    def _note_of(self, name: str) -> Note | None:
        with contextlib.suppress(FileNotFoundError, ValidationError):
            return Note.model_validate_json(self._note_path(name).read_bytes())
        return None

    def _note_path(self, name: str) -> Path:
        return self.path / NOTES / f"{name}.json"

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Locks for one change only, so that several job files, even of one build, can share the folder."""
        try:
            with contextlib.ExitStack() as cleanup:
                cleanup.callback(os.close, lock_file(self.path / ".farm/job-lock", "", lambda _: None))
                cleanup.callback(remove_tree, self._staging)
                remove_tree(self._staging)
                self._staging.mkdir()
                yield
        except OSError as error:
            fix = "Check its disk space and permissions, or choose another --output."
            raise FarmError(f"Cannot write to {self.path}: {error.strerror}. {fix}") from error
