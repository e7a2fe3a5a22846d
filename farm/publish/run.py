"""One run of a nightly: its folder in the archive, and which files there are the night's."""

import contextlib
import errno
import fnmatch
import os
import shutil
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path

from farm.errors import FarmError, InputError
from farm.publish import old_formats
from farm.publish.contents import differences, files_in, walk
from farm.publish.folder import Folder
from farm.publish.manifest import RECORDS, Entry, RunName, entry_path, names_in, read_entry
from farm.publish.run_manifest import RunManifest, read_manifest
from farm.publish.staging import staging_in
from farm.system import host
from farm.system.files import Stamp, as_text, stamp, write_atomically
from farm.system.removal import remove_tree
from farm.system.text import size
from farm.system.threads import UnderWay

OWNER = "run"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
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
FARMS_LOGS = (
    "logs/prepare/*.log",
    "logs/command/*.log",
    "logs/package/*.log",
    "logs/failures/*.log",
    "logs/on_failure.log",
)
FARMS_FILES = (*RUN_FILES, *FARMS_LOGS)


class Run:
    """A run's folder. Its entry lists the files that farm and the night's commands have put there."""

    def __init__(self, folder: Path, entry: Entry, identity: RunName) -> None:
        self.folder, self.name, self.entry, self.identity = folder, folder.name, entry, identity
        self._own = Folder(folder)
        # The digests of the files that package commands have archived.
        self.packaged: dict[str, str] = {}
        # The commands of different trees run side by side.
        self._noting, self.recordings = threading.Lock(), UnderWay()

    @cached_property
    def manifest(self) -> RunManifest | None:
        return read_manifest(self.folder)

    @property
    def is_finished(self) -> bool:
        return bool(self.manifest and self.manifest.is_finished)

    @property
    def is_green(self) -> bool:
        return bool(self.is_finished and self.manifest and self.manifest.state == "built")

    def log(self, name: str) -> Path:
        return self.folder / "logs" / f"{name}.log"

    @contextlib.contextmanager
    def recording_changes(self, owns_path: Callable[[str], bool] = lambda _: True) -> Iterator[list[str]]:
        """Around a command. What it has changed becomes the night's, and fills the list that this yields.

        `owns_path` leaves out the paths that other commands write meanwhile.
        """
        before, changed = self._stamps(owns_path), list[str]()

        def changed_paths() -> list[str]:
            return [path for path, now in self._stamps(owns_path).items() if before.get(path) != now]

        with self.recordings, writing_to_archive(self.folder.parent):
            try:
                yield changed
                for path in changed_paths():
                    # A job may be replacing its outputs.
                    with contextlib.suppress(FileNotFoundError):
                        self._replace_link_with_copy(path)
            finally:
                changed += changed_paths()
                self._list_or_remove(changed, [path for path in changed if path not in before])

    def lists(self, file: Path) -> bool:
        return as_text(str(file.relative_to(self.folder))) in self.entry.files

    def note_packaged(self, paths: Iterable[str]) -> None:
        """A command may have added to an earlier one's file, or have taken it into its own."""
        with self._noting:
            self.packaged = self._contents_of({*self.packaged, *paths})

    def check(self) -> None:
        found = self._contents_of(self.packaged)
        self._own.raise_if_changed(
            list(differences(self.packaged, found)), "was changed after it was packaged"
        )

    def write(self, files: Mapping[str, str]) -> None:
        for name, text in files.items():
            write_atomically(self.folder / name, text.encode())
        self._list(self._farms_files())

    def save(self) -> None:
        write_atomically(entry_path(self.folder, OWNER), self.entry.encode())

    def remove(self) -> None:
        """Deletes the night's files, even on a full disk. The folder stays if a user has files in it."""
        listed, farms = self.entry.files or old_formats.run_files(self.folder), self._farms_files()
        found = self._files()
        own = [
            path
            for path in found
            if (
                self._own.digests.of(path) == listed[key]
                if (key := as_text(path)) in listed
                else path in farms
            )
        ]
        # Removing whole folders also copes with those that a command has made read-only.
        tops = {path.partition("/")[0] for path in own}
        for path in tops if len(own) == len(found) else own:
            remove_tree(self.folder / path)
        # The entry goes last, so that a run which is only half removed is pruned again.
        for name in (old_formats.RUN_MARK, RECORDS):
            remove_tree(self.folder / name)
        for path in sorted((path for path, is_folder in walk(self.folder, [""]) if is_folder), reverse=True):
            with contextlib.suppress(OSError):
                (self.folder / path).rmdir()

    def _list(self, paths: Iterable[str]) -> None:
        if found := self._own.digests.of_each(paths):
            with self._noting:
                self.entry.files |= {as_text(path): digest for path, digest in found.items()}
                self.save()

    def _list_or_remove(self, changed: Iterable[str], new: Iterable[str]) -> None:
        """A file that is not listed is never pruned, so it would keep a disk full for all later nights."""
        try:
            self._list(changed)
        except OSError as error:
            if error.errno in NO_ROOM:
                for path in new:
                    remove_tree(self.folder / path)
                raise

    def _farms_files(self) -> set[str]:
        """Reports, logs and the outputs of jobs, which a killed night has had no time to list."""
        own = {str(path.relative_to(self.folder)) for glob in FARMS_FILES for path in self.folder.glob(glob)}
        for output in map(Folder, self.folder.glob("jobs/*")):
            owners = (
                f"{kind}/{name}" for kind in ("jobs", "job-logs") for name in names_in(output.path, kind)
            )
            entries = filter(None, map(output.entry, owners))
            intact = (
                path for one in entries for path, d in one.files.items() if output.digests.of(path) == d
            )
            own |= {f"jobs/{output.path.name}/{path}" for path in (*intact, *files_in(output.path, RECORDS))}
        return own

    def _contents_of(self, paths: Iterable[str]) -> dict[str, str]:
        """A link within the run counts as the file that it leads to."""
        top = self.folder.resolve()
        real = {path: (top / path).resolve() for path in paths if (top / path).is_file()}
        return {path: self._own.digests.of(os.path.relpath(file, top)) or "" for path, file in real.items()}

    def _replace_link_with_copy(self, path: str) -> None:
        """A later night could change what a link leads to, and with it this run."""
        file = self.folder / path
        if file.is_symlink():
            target = Path(os.path.normpath(file.parent / os.readlink(file)))
            top = self.folder.resolve()
            is_inside = target.is_relative_to(self.folder) or target.is_relative_to(top)
            if is_inside and Path(os.path.realpath(file)).is_relative_to(top):
                return
            if not file.is_file():
                raise InputError(
                    f"{file} is a link to {target}, which a later night could change. "
                    "Let the command copy the files, as with `cp -rL`."
                )
        elif not file.is_file() or file.stat().st_nlink == 1:
            return
        with staging_in(self.folder) as staging:
            staging.new.mkdir(parents=True)
            os.replace(shutil.copy2(file, staging.new / "copy"), file)

    def _stamps(self, is_wanted: Callable[[str], bool]) -> dict[str, Stamp]:
        files = self._files()
        # Another command's log may still grow.
        logs = {path for glob in FARMS_LOGS for path in fnmatch.filter(files, glob)}
        return {p: stamp(self.folder / p, follow=False) for p in files if p not in logs and is_wanted(p)}

    def _files(self) -> list[str]:
        tops = set(os.listdir(self.folder) if self.folder.is_dir() else ())
        return sorted(files_in(self.folder, *tops - {RECORDS, old_formats.RUN_MARK}))


def read_run(folder: Path, nightly_file: str = "", trees: Collection[str] = ()) -> Run | None:
    """The nightly file and its trees help to tell whose an old run is."""
    if folder.is_symlink():
        return None
    entry = read_entry(folder, OWNER) or old_formats.run_entry(folder, nightly_file, trees)
    return Run(folder, entry, entry.run) if entry and entry.run else None


@contextlib.contextmanager
def writing_to_archive(archive: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_elsewhere = error.filename and not Path(os.fsdecode(error.filename)).is_relative_to(archive)
        if error.errno in NO_ROOM:
            disk = next(filter(os.path.ismount, (archive.resolve(), *archive.resolve().parents)))
            fix = (
                f"The disk at {disk} has {size(host.free_disk(disk))} free. Make room there, or lower `keep`."
            )
        elif is_elsewhere:
            raise
        else:
            fix = "Check its owner and its permissions."
        raise FarmError(f"Cannot write to the archive {archive}: {error.strerror}. {fix}") from error
