"""Reads an installation's files, and remembers enough to notice cheaply that one has changed."""

import contextlib
import fnmatch
import hashlib
import json
import os
from pathlib import Path

from farm.errors import FarmError
from farm.files import write_atomically

LARGE_FILE_BYTES = 1 << 20

Stamp = tuple[int, int, int, int] | None


def stamp(path: str) -> Stamp:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Survey:
    """Stamps each path before it is looked at, even one that does not exist."""

    def __init__(self, memo: Path) -> None:
        self.stamps: dict[str, Stamp] = {}
        self._memo = memo
        self._remembered = _read_memo(memo)

    def has_file(self, path: str) -> bool:
        return self.stamps.setdefault(path, stamp(path)) is not None and os.path.isfile(path)

    def which(self, program: str, search_path: str) -> str | None:
        paths = (os.path.abspath(f"{folder}/{program}") for folder in search_path.split(":") if folder)
        return next((path for path in paths if self.has_file(path) and os.access(path, os.X_OK)), None)

    def glob(self, folder: str, pattern: str) -> list[str]:
        """The matching files. A folder is stamped only if a wildcard lists it, as others change idly."""
        if "*" not in pattern:
            return [f"{folder}/{pattern}"] if self.has_file(f"{folder}/{pattern}") else []
        first, _, rest = pattern.partition("/")
        names = sorted(fnmatch.filter(self._list(folder), first)) if "*" in first else [first]
        if rest:
            return [path for name in names for path in self.glob(f"{folder}/{name}", rest)]
        return [f"{folder}/{name}" for name in names if self.has_file(f"{folder}/{name}")]

    def digest(self, path: str) -> str:
        mark = self.stamps.setdefault(path, stamp(path))
        if mark is None or mark[1] < LARGE_FILE_BYTES:
            return _hash_file(path)
        real = os.path.realpath(path)
        match self._remembered.get(real):
            case [known, str(digest)] if known == list(mark):
                return digest
        digest = _hash_file(path)
        self._remembered[real] = [list(mark), digest]
        with contextlib.suppress(OSError):  # Without the memo the next survey is only slower.
            write_atomically(self._memo, json.dumps(self._remembered).encode())
        return digest

    def _list(self, folder: str) -> list[str]:
        self.stamps.setdefault(folder, stamp(folder))
        try:
            return os.listdir(folder)
        except OSError:
            return []


def _read_memo(memo: Path) -> dict[str, object]:
    try:
        remembered = json.loads(memo.read_bytes())
    except (OSError, ValueError):
        return {}
    return remembered if isinstance(remembered, dict) else {}


def _hash_file(path: str) -> str:
    digest = hashlib.sha256()
    try:
        with open(path, "rb") as file:
            while block := file.read(LARGE_FILE_BYTES):
                digest.update(block)
    except OSError as error:
        raise FarmError(
            f"Cannot read the toolkit's file {path}: {error.strerror}. Let this user read the toolkit."
        ) from error
    return digest.hexdigest()
