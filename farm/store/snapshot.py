"""A build's private copy of its inputs, which later edits to the tree cannot reach."""

import hashlib
import os
import stat
import tempfile
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

from farm.action import File, digest_of
from farm.errors import FarmError, InputError
from farm.system.content import SMALL_BYTES, Content, LargeContent, file_content, pieces_at, whole
from farm.system.files import Stamp, is_settled, stamp

MAX_BLOB_BYTES = 2 << 30
Parsed = TypeVar("Parsed")


class Snapshot:
    """Contents by digest, in one unnamed file, which vanishes however the process ends."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        try:
            if folder:
                folder.mkdir(parents=True, exist_ok=True)
            self._spool = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 - lives as long as the snapshot
        except OSError as error:
            raise self._unwritable(error) from error
        self._places: dict[str, tuple[int, int]] = {}
        # If set, a file that is added again is read again only when its stamp has changed.
        self.trusts_stamps = False
        self._stamped: dict[str, tuple[Stamp, File]] = {}
        self._parsed: dict[tuple[Callable[[Any], Any], str], Any] = {}
        self._size = 0
        self._lock = threading.Lock()

    def add(self, data: bytes) -> str:
        digest = digest_of(data)
        with self._lock:
            if digest not in self._places:
                self._write(data, self._size)
                self._places[digest] = self._size, len(data)
                self._size += len(data)
        return digest

    def add_file(self, path: Path | str) -> File:
        current = stamp(path) if self.trusts_stamps else None
        if (known := self._stamped.get(str(path))) and known[0] == current:
            return known[1]
        settled, file = is_settled(current), self._read_in(path)
        if current and settled:
            self._stamped[str(path)] = current, file
        return file

    def _read_in(self, path: Path | str) -> File:
        try:
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_BLOB_BYTES:
                raise InputError(f"{path} cannot be an input: only regular files of up to 2 GiB can.")
            content = file_content(path)
            digest = self.add(content) if isinstance(content, bytes) else self._add_large(content)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Restore it or fix its mode.") from error
        return File(digest=digest, executable=bool(status.st_mode & stat.S_IXUSR))

    def _add_large(self, content: LargeContent) -> str:
        """It takes its room first, so that other threads need not wait while it is copied."""
        with self._lock:
            start = end = self._size
            self._size += content.size
        hashed = hashlib.sha256()
        for piece in content.pieces():
            hashed.update(piece)
            self._write(piece, end)
            end += len(piece)
        with self._lock:
            if (
                self._places.setdefault(hashed.hexdigest(), (start, content.size))[0] != start
                and self._size == end
            ):
                self._size = start
        return hashed.hexdigest()

    def _write(self, data: bytes, offset: int) -> None:
        try:
            written = 0
            while written < len(data):
                written += os.pwrite(self._spool.fileno(), data[written:], offset + written)
        except OSError as error:
            raise self._unwritable(error) from error

    def content(self, digest: str) -> Content:
        offset, size = self._places[digest]
        if size <= SMALL_BYTES:
            return os.pread(self._spool.fileno(), size, offset)
        return LargeContent(size, partial(pieces_at, self._spool.fileno(), offset, size))

    def size(self, digest: str) -> int:
        return self._places[digest][1]

    def read(self, digest: str) -> bytes:
        return whole(self.content(digest))

    def parsed(self, digest: str, parser: Callable[[bytes], Parsed]) -> Parsed:
        """Each parser reads each content once."""
        return self._once(digest, parser, self.read)

    def scanned(self, digest: str, scanner: Callable[[Content], Parsed]) -> Parsed:
        """Like `parsed`, for what may be large."""
        return self._once(digest, scanner, self.content)

    def _once(self, digest: str, parser: Callable[[Any], Parsed], read: Callable[[str], Any]) -> Parsed:
        if (parser, digest) not in self._parsed:
            self._parsed[parser, digest] = parser(read(digest))
        return cast(Parsed, self._parsed[parser, digest])

    def __contains__(self, digest: str) -> bool:
        return digest in self._places

    def _unwritable(self, error: OSError) -> FarmError:
        """Its own error, since callers would blame an OSError on the file that they are adding."""
        place, setting = (self._folder, "FARM_HOME") if self._folder else (tempfile.gettempdir(), "TMPDIR")
        return FarmError(
            f"Cannot write to {place}: {error.strerror}. Make room, or set {setting} to a writable folder."
        )
