"""One run of a nightly: its folder in the archive, and which files there are the night's."""

import contextlib
import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from pathlib import Path

from farm.errors import InputError
from farm.publish import old_formats
from farm.publish.contents import differences, files_in, walk
from farm.publish.folder import Folder
from farm.publish.manifest import RECORDS, Entry, RunName, entry_path, read_entry
from farm.publish.run_manifest import Manifest, read_manifest
from farm.publish.staging import staging_in
from farm.system.files import Stamp, as_text, is_newer, stamp, write_atomically
from farm.system.removal import remove_tree

OWNER = "run"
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
# farm writes to these all night.
FARMS_FOLDERS = (RECORDS, "jobs", "logs")


class Run:
    def __init__(self, folder: Path, entry: Entry, mark: RunName) -> None:
        self.folder, self.name, self.entry, self.mark = folder, folder.name, entry, mark
        self._own = Folder(folder)
        # What commands had put there when the last package command ended.
        self._packaged: dict[str, str] | None = None
        self._refused: set[str] = set()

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

    def digest_of(self, path: str) -> str | None:
        """That of the file itself, if the path is a link within the run."""
        return self._own.digests.of(os.path.relpath((self.folder / path).resolve(), self.folder.resolve()))

    def stamps(self) -> dict[str, Stamp]:
        """Those of the files that commands have put there."""
        return {
            path: stamp(self.folder / path)
            for path in self._files_of_commands()
            if (self.folder / path).is_file()
        }

    @contextlib.contextmanager
    def packaging(self) -> Iterator[None]:
        self._packaged = None
        yield
        self.cut_links()
        self._packaged = self._own.digests.of_each(self._files_of_commands())

    def cut_links(self) -> None:
        """For after a command. A later night could change what a link leads to, and with it this run."""
        for path in set(self._files_but(RECORDS)) - self._refused:
            with contextlib.suppress(FileNotFoundError):
                self._make_own(path)

    def check(self) -> None:
        if self._packaged is not None:
            found = self._own.digests.of_each(self._files_of_commands())
            self._own.refuse(list(differences(self._packaged, found)), "was changed after it was packaged")

    def write(self, files: Mapping[str, str]) -> None:
        for name, text in files.items():
            write_atomically(self.folder / name, text.encode())
        self.list_files()

    def list_files(self) -> None:
        """All that is there at the night's end is its own. What is added or changed later is the user's."""
        found = self._own.digests.of_each(self._files_but(RECORDS))
        self.entry.files = {as_text(path): digest for path, digest in found.items()}
        self.save()

    def save(self) -> None:
        write_atomically(entry_path(self.folder, OWNER), self.entry.encode())

    def remove(self) -> None:
        """It needs no room on the disk. The folder stays if a user has files in it."""
        found = self._files_but(RECORDS)
        own = list(self._unchanged(found) if self.entry.files else self._from_before_its_end(found))
        if len(own) == len(found):
            for name in set(os.listdir(self.folder)) - {RECORDS}:
                remove_tree(self.folder / name)
        else:
            for path in own:
                remove_tree(self.folder / path)
        # The entry goes last, so that a run which is only half removed is pruned again.
        for name in (old_formats.RUN_MARK, RECORDS):
            remove_tree(self.folder / name)
        for path in sorted((path for path, is_folder in walk(self.folder, [""]) if is_folder), reverse=True):
            with contextlib.suppress(OSError):
                (self.folder / path).rmdir()

    def _unchanged(self, paths: list[str]) -> Iterator[str]:
        return (path for path in paths if self.entry.files.get(as_text(path)) == self._own.digests.of(path))

    def _from_before_its_end(self, paths: list[str]) -> Iterator[str]:
        """For a run with no list of its files, as after a kill. It ended with farm's last write."""
        patterns = (
            *RUN_FILES,
            "logs/prepare/*.log",
            "logs/package/*.log",
            "logs/on_failure.log",
            f"jobs/*/{RECORDS}",
        )
        signs = filter(None, (stamp(path) for pattern in patterns for path in self.folder.glob(pattern)))
        if last := max(signs, key=lambda mark: mark.mtime, default=None):
            yield from (path for path in paths if not is_newer(stamp(self.folder / path, follow=False), last))

    def _make_own(self, path: str) -> None:
        file = self.folder / path
        if file.is_symlink():
            target = os.path.normpath(file.parent / os.readlink(file))
            if Path(target).is_relative_to(self.folder) and Path(os.path.realpath(file)).is_relative_to(
                self.folder.resolve()
            ):
                return
            if not file.is_file():
                self._refused.add(path)
                raise InputError(
                    f"{file} is a link to {target}, which a later night could change. "
                    "Let the command copy the files, as with `cp -rL`."
                )
        elif not file.is_file() or file.stat().st_nlink == 1:
            return
        with staging_in(self.folder) as staging:
            staging.new.mkdir(parents=True)
            os.replace(shutil.copy2(file, staging.new / "copy"), file)

    def _files_of_commands(self) -> list[str]:
        return self._files_but(*FARMS_FOLDERS)

    def _files_but(self, *names: str) -> list[str]:
        tops = set(os.listdir(self.folder) if self.folder.is_dir() else ()) - {*names, old_formats.RUN_MARK}
        return sorted(files_in(self.folder, *tops))


def read_run(folder: Path, nightly_file: str = "", trees: Collection[str] = ()) -> Run | None:
    """The nightly file and its trees only help to tell whose a run of release 0.1 is."""
    if folder.is_symlink():
        return None
    entry = read_entry(folder, OWNER) or old_formats.run_entry(folder, nightly_file, trees)
    return Run(folder, entry, entry.run) if entry and entry.run else None
