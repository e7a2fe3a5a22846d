"""A store's bytes in a directory, local or shared. A file's time stamp is its last use."""

import contextlib
import errno
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from farm.errors import FarmError
from farm.store.backend import CHUNK_BYTES, FORMAT, KEY, UNFINISHED, Namespace, StoredEntry
from farm.system.files import write_atomically

T = TypeVar("T")
_SHARING = "Let all of its users write all of it, with `setfacl -R -m g:GROUP:rwX,d:g:GROUP:rwX`"


class DirectoryBackend:
    def __init__(self, folder: Path, *, is_shared: bool = False) -> None:
        """It `is_shared` if other hosts write files that this one is waiting for."""
        self.address = str(folder)
        self._is_shared = is_shared
        self._making_room, self._made_room = threading.Lock(), 0.0

    def check_exists(self) -> None:
        try:
            os.listdir(f"{self.address}/{FORMAT}")
        except OSError as error:
            raise FarmError(
                f"There is no store in {self.address}: {error.strerror}. Check the path."
            ) from error

    def now(self) -> float:
        with self._explained():
            os.makedirs(self.address, exist_ok=True)
            os.utime(self.address)
            return os.stat(self.address).st_mtime

    def read(self, namespace: Namespace, keys: Sequence[str]) -> Iterator[bytes | None]:
        return self._each(_chunk, namespace, keys)

    def read_and_touch(self, namespace: Namespace, keys: Sequence[str]) -> Iterator[bytes | None]:
        return self._each(lambda path: _chunk(_touched(path)), namespace, keys)

    def read_rest(self, namespace: Namespace, key: str) -> Iterator[bytes]:
        """It opens the file for each chunk, since on NFS an open one goes stale if a host writes it again."""
        for offset in itertools.count(CHUNK_BYTES, CHUNK_BYTES):
            (chunk,) = self._each(partial(_chunk, offset=offset), namespace, [key])
            if not chunk:
                return
            yield chunk

    def write(self, namespace: Namespace, values: Mapping[str, bytes]) -> None:
        with self._explained():
            for key, data in values.items():
                path = self._path(namespace, key)
                if not self._write_or_make_room(path, data):
                    write_atomically(path, data)

    def write_chunks(self, namespace: Namespace, key: str, chunks: Iterable[bytes]) -> bool:
        with self._explained(), contextlib.suppress(FileNotFoundError):
            return self._write_or_make_room(self._path(namespace, key), chunks)
        return False

    def _write_or_make_room(self, path: str, data: bytes | Iterable[bytes]) -> bool:
        """False if the disk was full. Tiling keys are only a cache, so they have then given way."""
        began = time.monotonic()
        try:
            write_atomically(path, data)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            with self._making_room:
                if keys := [key.key for key in self.entries("keys") if not key.key.endswith(UNFINISHED)]:
                    self.remove("keys", keys)
                    self._made_room = time.monotonic()
            # Another thread may have made room. A small value is tried again in any case.
            if self._made_room < began and not isinstance(data, bytes):
                raise
            return False
        return True

    def has(self, namespace: Namespace, keys: Sequence[str]) -> list[bool]:
        return list(map(bool, self._each(os.stat, namespace, keys)))

    def touch(self, namespace: Namespace, keys: Sequence[str]) -> list[bool]:
        return list(map(bool, self._each(_touched, namespace, keys)))

    def entries(self, namespace: Namespace) -> list[StoredEntry]:
        found = []
        for folder, _, names in os.walk(
            f"{self.address}/{FORMAT}/{namespace}", onerror=self._refuse_unreadable
        ):
            with self._explained():
                for name in filter(KEY.fullmatch, names):
                    if status := _if_present(os.stat, f"{folder}/{name}"):
                        # A temporary file is listed by its folder, so that it can be removed.
                        key = f"{folder[-2:]}{name}" if name.startswith(".") else name
                        found.append(StoredEntry(key, status.st_size, status.st_mtime))
        return found

    def remove(
        self, namespace: Namespace, keys: Sequence[str], unless_used_since: float | None = None
    ) -> None:
        for key in keys:
            path = self._path(namespace, key)
            with self._explained(), contextlib.suppress(FileNotFoundError):
                if unless_used_since is None or os.stat(path).st_mtime < unless_used_since:
                    os.unlink(path)

    def room(self) -> None:
        """Other files may be what fills a disk, so a store does not shrink for that."""

    def _refuse_unreadable(self, error: OSError) -> None:
        with self._explained(), contextlib.suppress(FileNotFoundError):
            raise error

    def _each(self, use: Callable[[str], T], namespace: Namespace, keys: Sequence[str]) -> Iterator[T | None]:
        with self._explained():
            for key in keys:
                found = _if_present(use, path := self._path(namespace, key))
                if found is None and self._is_shared:
                    _refresh_folders_of(path)
                    found = _if_present(use, path)
                yield found

    def _path(self, namespace: Namespace, key: str) -> str:
        if not KEY.fullmatch(key):
            raise ValueError(f"{key!r} is not a key of the store")
        return f"{self.address}/{FORMAT}/{namespace}/{key[:2]}/{key[2:] if key.endswith(UNFINISHED) else key}"

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            fix = _SHARING if isinstance(error, PermissionError) else "Check its disk, run `farm cache gc`"
            raise FarmError(
                f"Cannot use the store in {self.address}: {error.strerror}. "
                f"{fix}, or set FARM_STORE to another place."
            ) from error


def _if_present(use: Callable[[str], T], path: str) -> T | None:
    try:
        return use(path)
    except FileNotFoundError:
        return None


def _refresh_folders_of(path: str) -> None:
    """An NFS client remembers "not found" until it sees the folder change. Opening a folder makes it look."""
    folder = os.path.dirname(path)
    for parent in (os.path.dirname(folder), folder):
        with contextlib.suppress(OSError):
            os.close(os.open(parent, os.O_RDONLY | os.O_DIRECTORY))


def _chunk(path: str, offset: int = 0) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.pread(descriptor, min(os.fstat(descriptor).st_size, CHUNK_BYTES), offset)
    finally:
        os.close(descriptor)


def _touched(path: str) -> str:
    try:
        os.utime(path)
    except PermissionError:  # Another user's file can be read without being marked.
        os.stat(path)
    return path
