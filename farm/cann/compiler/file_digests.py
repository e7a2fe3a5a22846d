"""Reads an installation's files, and remembers enough to notice cheaply that one has changed."""

import contextlib
import glob
import json
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from farm.action import digest_of
from farm.errors import FarmError
from farm.system.files import FileStamp, Stamp, digest_of_file, has_stamp, stamp, write_atomically

LARGE_FILE_BYTES = 1 << 20
# Python writes the first as it runs, and the others tell where and when a package was installed.
_IGNORED_ENDINGS = ("__pycache__", ".dist-info", ".egg-info", ".pth", "site-packages/bin")

# Each file's path and stamp, by its name. A name that leads to an earlier folder has that folder's name.
Listing = dict[str, tuple[str, Stamp]]


class FileDigests:
    """Stamps each path before it is looked at, even one that does not exist."""

    def __init__(self, memo: Path) -> None:
        self._stamps: dict[str, Stamp] = {}
        self._listings: list[_Folders] = []
        self._memo = memo
        self._remembered = _read_memo(memo)
        self._checking = threading.Lock()
        self._last_check = time.monotonic()
        self._found_changed = False
        self._cpu_seconds = 0.0

    def changed(self, until: float) -> bool:
        """Whether a file was touched, or has come or gone. Any look that began after `until` will do."""
        if self._last_check > until:
            return self._found_changed
        with self._checking:
            if not self._found_changed and self._last_check <= until:
                began, cpu = time.monotonic(), time.thread_time()
                self._found_changed = any(
                    stamp(path) != known for path, known in self._stamps.items()
                ) or any(folders.changed() for folders in self._listings)
                self._last_check, self._cpu_seconds = began, time.thread_time() - cpu
        return self._found_changed

    def seconds_until_due(self, share_of_core: float) -> float:
        """For a look that can wait. There are thousands of files, so any look puts the next off."""
        return max(0, self._last_check + self._cpu_seconds / share_of_core - time.monotonic())

    def has_file(self, path: str) -> bool:
        return self._stamps.setdefault(path, stamp(path)) is not None and os.path.isfile(path)

    def which(self, program: str, folders: Sequence[str]) -> str | None:
        paths = (os.path.abspath(f"{folder}/{program}") for folder in folders if folder)
        return next((path for path in paths if self.has_file(path) and os.access(path, os.X_OK)), None)

    def glob(self, folder: str, pattern: str) -> list[str]:
        """The matching files. A folder is stamped only if a wildcard lists it, as others change idly."""
        parts = pattern.split("/")
        for depth in (depth for depth, part in enumerate(parts) if "*" in part):
            self._watch(folder, parts[:depth])
        return [path for path in self._watch(folder, parts) if os.path.isfile(path)]

    def digest(self, path: str) -> str:
        mark = self._stamps.setdefault(path, stamp(path))
        if mark is None or mark.size < LARGE_FILE_BYTES:
            return _hash_file(path)
        return self.remembered(os.path.realpath(path), list(mark), lambda: _hash_file(path))

    def digest_folders(self, folders: dict[str, str]) -> str | None:
        """One digest of all in these folders, which are given by name. None if they hold no file."""
        self._listings.append(_Folders(folders))
        listing = self._listings[-1].listing
        if not any(mark for _, mark in listing.values()):
            return None
        place, mark = " ".join(folders.values()), digest_of(json.dumps(listing).encode())
        if known := self._recall(place, mark):
            return known
        # What this user cannot read, its compiles cannot either.
        readable = {
            name: entry for name, entry in listing.items() if not entry[1] or os.access(entry[0], os.R_OK)
        }
        contents = {name: _hash_file(path) if found else path for name, (path, found) in readable.items()}
        return self._remember(place, mark, digest_of(json.dumps(contents).encode()))

    def files_in(self, folders: dict[str, str]) -> list[str]:
        """Those that `digest_folders` has found there."""
        listing = next(one.listing for one in self._listings if one.folders == folders)
        return [path for path, mark in listing.values() if mark]

    def remembered(self, place: str, mark: object, compute: Callable[[], str]) -> str:
        """What `compute` gives, or what it gave for that place when the mark was the same."""
        known = self._recall(place, mark)
        return self._remember(place, mark, compute()) if known is None else known

    def found_files(
        self, place: str, mark: str, folders: Iterable[str], find: Callable[[], list[str]]
    ) -> list[str]:
        """What a slow search finds. It is repeated if one of those files or of these folders has changed.

        `changed` takes no notice of that, since any new package changes the folders.
        """
        before = [mark, *map(stamp, sorted(folders))]

        def state(files: Sequence[str]) -> str:
            paths = sorted({*files, *map(os.path.dirname, files)})
            return digest_of(json.dumps([*before, *map(stamp, paths)]).encode())

        match self._remembered.get(place):
            case [known, str(text)] if known == state(text.splitlines()):
                return text.splitlines()
        files = find()
        self._remember(place, state(files), "\n".join(files))
        return files

    def _watch(self, folder: str, parts: Sequence[str]) -> list[str]:
        """Stamps the paths that match. What follows the last wildcard need not exist yet."""
        depth = max((depth for depth, part in enumerate(parts, 1) if "*" in part), default=0)
        found = sorted(glob.glob("/".join(parts[:depth]), root_dir=folder)) if depth else [""]
        paths = ["/".join(filter(None, [folder, name, *parts[depth:]])) for name in found]
        for path in paths:
            self._stamps.setdefault(path, stamp(path))
        return paths

    def _recall(self, place: str, mark: object) -> str | None:
        match self._remembered.get(place):
            case [known, str(digest)] if known == mark:
                return digest
        return None

    def _remember(self, place: str, mark: object, digest: str) -> str:
        # Another toolkit's entries may have been added meanwhile.
        self._remembered = _read_memo(self._memo) | {place: [mark, digest]}
        with contextlib.suppress(OSError):  # Without the memo the next run is only slower.
            write_atomically(self._memo, json.dumps(self._remembered).encode())
        return digest


class _Folders:
    def __init__(self, folders: dict[str, str]) -> None:
        self.folders = folders
        self.listing, self._stamps = _listing(folders)

    def changed(self) -> bool:
        """Lists them again only if a stamp differs. A folder's also does when Python writes its cache."""
        if all(map(has_stamp, self._stamps.keys(), self._stamps.values())):
            return False
        listing, stamps = _listing(self.folders)
        if listing == self.listing:
            self._stamps = stamps
        return listing != self.listing


def stamps_within(folders: Iterable[str]) -> dict[str, Stamp]:
    """Those of all files, less what Python writes as it runs."""
    return dict(_listing({folder: folder for folder in folders})[0].values())


def _listing(folders: dict[str, str]) -> tuple[Listing, dict[str, Stamp]]:
    """With the stamp of each path that it has looked at.

    A toolkit links to most of its folders from several places. Each is entered once.
    """
    listing: Listing = {}
    stamps: dict[str, Stamp] = {}
    entered: dict[tuple[int, int], str] = {}

    def enter(name: str, folder: str) -> None:
        stamps[folder] = None
        try:
            stamps[folder] = FileStamp.of(status := os.stat(folder))
            if (first := entered.setdefault((status.st_dev, status.st_ino), name)) != name:
                listing[name] = first, None
                return
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError:
            return
        for entry in entries:
            if entry.path.endswith(_IGNORED_ENDINGS):
                continue
            if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                enter(f"{name}/{entry.name}", entry.path)
            elif (mark := stamps.setdefault(entry.path, stamp(entry.path))) and entry.is_file():
                listing[f"{name}/{entry.name}"] = entry.path, mark

    for name, folder in folders.items():
        enter(name, folder)
    return listing, stamps


def _read_memo(memo: Path) -> dict[str, object]:
    try:
        remembered = json.loads(memo.read_bytes())
    except (OSError, ValueError):
        return {}
    return remembered if isinstance(remembered, dict) else {}


def _hash_file(path: str) -> str:
    try:
        return digest_of_file(path)
    except OSError as error:
        raise FarmError(
            f"Cannot read the toolkit's file {path}: {error.strerror}. Let this user read the toolkit."
        ) from error
