"""The folder that receives jobs' outputs and logs. Each job's folder changes whole or not at all."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path

from farm.action import File, digest_of
from farm.errors import InputError
from farm.journal import Delivery
from farm.publish import old_formats
from farm.publish.contents import files_in
from farm.publish.folder import Folder
from farm.publish.locks import Say
from farm.publish.manifest import RECORDS, Entry, relative_source
from farm.store.store import Store
from farm.system.files import is_same_file

LOG_FOLDER = "job_logs"


class JobOutput:
    """One job file's output. It locks for one change at a time, so that several files can share it."""

    def __init__(self, path: Path, job_file: Path, store: Store, read_at: float, say: Say) -> None:
        self.path = path
        self._folder, self._job_file, self._store, self._say = (
            Folder(path, with_modes=True),
            job_file,
            store,
            say,
        )
        self._origin = Entry(source=relative_source(path, job_file), read_at=read_at)

    def open(self, names: Collection[str]) -> None:
        """Refuses a folder in which these jobs would replace something that is not theirs."""
        if self.path.resolve() == self._job_file.parent:
            raise InputError(f"{self.path} holds the job file and its inputs. Choose another --output.")
        if not (self.path / RECORDS).exists():
            # A user's folder that is refused does not even get a lock.
            self._folder.refuse_unknown(None, names)
        with self._locked():
            self._folder.note_future_entries(self._folder.entries("jobs").values())
            for name in names:
                self._folder.refuse_unknown(self._own_entry(name), [name])
                self._folder.refuse_unknown(
                    self._folder.entry(f"job-logs/{name}"), [f"{LOG_FOLDER}/{name}.log"]
                )

    def has_files(self, name: str) -> bool:
        return bool(files_in(self.path, name))

    def publish(
        self,
        name: str,
        files: Mapping[str, File],
        folders: Iterable[str],
        toolkit: str,
        actions: dict[str, str],
    ) -> Delivery:
        """Makes the job's folder hold just these, unless a later run has filled it."""
        whole = list(dict.fromkeys(os.path.normpath(f"{name}/{folder}") for folder in (".", *folders)))
        entry = self._origin.model_copy(update={"folders": whole, "toolkit": toolkit, "actions": actions})
        contents = {f"{name}/{path}": file for path, file in files.items()}
        with self._locked():
            if self._has_later(name):
                self._folder.expect(f"jobs/{name}", entry, contents)
                return "kept_previous" if self._folder.problems(f"jobs/{name}") else "unchanged"
            return (
                "published"
                if self._folder.replace(f"jobs/{name}", entry, contents, self._store)
                else "unchanged"
            )

    def place_of_partial_outputs(self, step: str) -> Path:
        return self.path / LOG_FOLDER / f"{step}.failed"

    def keep_log(self, job: str, step: str, text: str, partial_outputs: Mapping[str, File]) -> None:
        """`partial_outputs` are what the step had made when it failed. They replace those of the last run."""
        failed = f"{LOG_FOLDER}/{step}.failed"
        contents: dict[str, File | bytes] = {
            f"{failed}/{path}": file for path, file in partial_outputs.items()
        }
        contents[f"{LOG_FOLDER}/{step}.log"] = text.encode(errors="backslashreplace")
        with self._locked():
            if not self._has_later(job):
                entry = Entry(folders=[failed] if partial_outputs else [])
                self._folder.replace(f"job-logs/{step}", entry, contents, self._store)

    def check(self, allowed: Callable[[Path], bool]) -> None:
        owners = [owner for owner in self._folder.made if owner.startswith("jobs/")]
        found = (self._folder.problems(owner, lambda path: allowed(self.path / path)) for owner in owners)
        self._folder.raise_if_changed([problem for problems in found for problem in problems])

    def _has_later(self, name: str) -> bool:
        entry = self._own_entry(name)
        return bool(
            entry and self._folder.is_later(entry, self._origin.read_at) and self._folder.is_there(entry)
        )

    def _own_entry(self, name: str) -> Entry | None:
        entry = self._folder.entry(f"jobs/{name}")
        writer = (
            self.path.resolve() / entry.source if entry and self._folder.is_there(entry) else self._job_file
        )
        if writer.is_file() and not is_same_file(writer, self._job_file):
            raise InputError(
                f"{self.path / name} holds the outputs of a job of {os.path.normpath(writer)}. "
                "Move it away, rename the job, or choose another --output."
            )
        return entry

    def _locked(self) -> contextlib.ExitStack:
        return self._folder.lock("", self._say)


def is_written_for_jobs(folder: str) -> bool:
    """Tells the folders that farm has written for jobs from those of the same names that a user has made."""
    parent, name = os.path.split(folder)
    if not os.path.isdir(f"{parent}/{RECORDS}"):
        return False
    output = Folder(Path(parent))
    if not (entry := output.entry(f"jobs/{name}") or old_formats.job_entry(output.path, name)):
        return name in (RECORDS, LOG_FOLDER)
    # Anybody may have an empty file of the same name.
    own = (
        path
        for path, digest in entry.files.items()
        if digest != digest_of(b"") and output.digests.of(path) == digest
    )
    return any(own) or entry.files.keys() >= set(files_in(output.path, name))
