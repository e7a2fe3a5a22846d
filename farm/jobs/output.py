"""The folder that receives jobs' outputs and logs. Each job's folder changes whole or not at all.

Under `.farm/`, it has a lock, a staging folder, and a note for each folder that farm wrote.
"""

import contextlib
import os
import time
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from farm.action import File, digest_of
from farm.errors import FarmError, InputError
from farm.jobs.ownership import (
    LOG_FOLDER,
    NOTES,
    SAMPLES,
    Note,
    has_files,
    note_of_own_folder,
    note_path,
    samples_of,
)
from farm.journal import Delivery
from farm.store.checkout import Checkout, has_contents, swap_in
from farm.store.store import Store
from farm.store.write_order import WriteOrder
from farm.system.files import as_text, lock_file, modified_at, write_atomically
from farm.system.removal import remove_tree


class JobOutput:
    def __init__(self, path: Path, job_file: Path, store: Store) -> None:
        self.path = path
        self._job_file = job_file
        self._store = store
        self._file = as_text(os.path.relpath(job_file, path.resolve()))
        self._orders: dict[str, WriteOrder] = {}
        self._staging = path / ".farm/job-staging"

    def open(self, names: Collection[str]) -> None:
        """Refuses a folder in which these jobs would replace something that is not theirs."""
        if self.path.resolve() == self._job_file.parent:
            raise InputError(f"{self.path} holds the job file and its inputs. Choose another --output.")
        for name in names:
            self._check_owner(name)
            self._orders[name] = WriteOrder(
                self.path / f".farm/job-order/{name}.json", self._file, time.time()
            )
        with self._writing():
            (self.path / NOTES).mkdir(exist_ok=True)

    def has_files(self, name: str) -> bool:
        return has_files(self.path / name)

    def has_later(self, name: str) -> bool:
        """Whether a run that read its inputs after this one has published the job."""
        self._orders[name].load()
        return self._orders[name].has_later(name) and (self.path / name).exists()

    def publish(self, name: str, files: Mapping[str, File], folders: Collection[str]) -> Delivery:
        """Makes the job's folder hold just these, unless a later run has filled it."""
        place, checkout = self.path / name, Checkout(files, folders, with_modes=True)
        with self._writing():
            earlier = self._check_owner(name)
            if self.has_later(name):
                return "kept_previous"
            note = Note(file=self._file, modified=modified_at(place), samples=samples_of(files))
            if not (current := checkout.is_at(place)):
                staged = checkout.stage(self._store, self._staging)
                # This fits the old folder and the new, whichever a kill leaves.
                both = [*note.samples, *(earlier.samples[:SAMPLES] if earlier else ())]
                write_atomically(
                    note_path(place), note.model_copy(update={"samples": both}).model_dump_json().encode()
                )
                swap_in(staged, place, self._staging)
                note.modified = modified_at(place)
            if note != earlier:
                write_atomically(note_path(place), note.model_dump_json().encode())
            self._orders[name].note(name)
            self._orders[name].save()
        return "unchanged" if current else "published"

    def keep_log(self, step: str, text: str) -> None:
        path, data = self.path / LOG_FOLDER / f"{step}.log", text.encode(errors="backslashreplace")
        if not has_contents(path, File(digest=digest_of(data))):
            with self._writing():
                write_atomically(path, data)

    def keep_partial_outputs(self, step: str, files: Mapping[str, File]) -> Path | None:
        """What a step had made when it failed. With no files, those of an earlier failure are removed."""
        place = self.path / LOG_FOLDER / f"{step}.failed"
        if files or place.exists():
            with self._writing():
                remove_tree(place)
                if files:
                    swap_in(
                        Checkout(files, with_modes=True).stage(self._store, self._staging),
                        place,
                        self._staging,
                    )
        return place if files else None

    def _check_owner(self, name: str) -> Note | None:
        place, fix = self.path / name, "Move it away, rename the job, or choose another --output."
        if not os.path.lexists(place):
            return None
        if (note := note_of_own_folder(place)) is None:
            raise InputError(f"The job {name!r} would replace {place}, which farm did not write. {fix}")
        if note.file != self._file and (other := self.path.resolve() / note.file).exists():
            raise InputError(f"{place} holds the outputs of a job of {os.path.normpath(other)}. {fix}")
        return note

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
