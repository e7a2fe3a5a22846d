"""A worker's local copy of inputs, from which sandboxes are filled."""

import contextlib
import fcntl
import os
import shutil
import threading
import time
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

from farm.store.store import MissingBlob, Store
from farm.system.files import Stamp, stamp

LARGE_FILE_BYTES = 1 << 20
# Linux's request to let two files share their blocks until one is written to.
FICLONE = 0x40049409


class _CachedFile(NamedTuple):
    size: int
    stamp: Stamp


class InputCache:
    """Files by digest, the least recently used of which go when there are too many bytes.

    A file that something else has changed or deleted is fetched again.
    """

    def __init__(self, store: Store, folder: Path, limit: int) -> None:
        self._store = store
        self._folder = folder
        self._limit = limit
        self._entries: OrderedDict[str, _CachedFile] = OrderedDict()
        self._total = 0
        self._found_damaged: dict[str, float] = {}
        # Held while fetching too, so that slots which start together fetch a large library once.
        self._lock = threading.Lock()

    def copy(self, digests: Mapping[str, str]) -> None:
        """Writes each digest's contents to its path. Never a link, which root could write through."""
        with self._lock:
            self._fetch([digest for digest in set(digests.values()) if digest not in self._entries])
        for path, digest in digests.items():
            source, size = self._open(digest)
            with source, open(path, "wb") as target:
                _copy(source, target, size)
        with self._lock:
            self._shrink(self._limit)

    def clear(self) -> None:
        with self._lock:
            self._shrink(0)

    def was_damaged(self, digest: str, since: float) -> bool:
        with self._lock:
            self._check(digest)
            return self._found_damaged.get(digest, 0) > since

    def _check(self, digest: str) -> None:
        if digest in self._entries and self._entries[digest].stamp != stamp(f"{self._folder}/{digest}"):
            self._found_damaged[digest] = time.monotonic()
            self._remove(digest)

    def _open(self, digest: str) -> tuple[BinaryIO, int]:
        path = f"{self._folder}/{digest}"
        with self._lock:
            self._check(digest)
            if digest not in self._entries:
                self._fetch([digest])
            self._entries.move_to_end(digest)
            return open(path, "rb", buffering=0), self._entries[digest].size

    def _fetch(self, digests: list[str]) -> None:
        if digests:
            self._folder.mkdir(exist_ok=True)
        try:
            for digest, data in zip(digests, self._store.get_blobs(digests), strict=True):
                self._write(digest, data)
        except MissingBlob:
            # All that is corrupt goes now, so that the coordinator has to send inputs again only once.
            self._store.unreadable(digests)
            raise

    def _write(self, digest: str, data: bytes) -> None:
        path = self._folder / digest
        try:
            path.write_bytes(data)
            path.chmod(0o444)
            # File times are coarse. From a time long past, even the earliest write makes a difference.
            os.utime(path, ns=(0, 0))
        except OSError:
            path.unlink(missing_ok=True)
            raise
        self._entries[digest] = _CachedFile(len(data), stamp(path))
        self._total += len(data)

    def _shrink(self, limit: int) -> None:
        while self._entries and (self._total > limit or not limit):
            self._remove(next(iter(self._entries)))

    def _remove(self, digest: str) -> None:
        if entry := self._entries.pop(digest, None):
            self._total -= entry.size
            (self._folder / digest).unlink(missing_ok=True)


def _copy(source: BinaryIO, target: BinaryIO, size: int) -> None:
    """Each slot has its own tiling library, which costs no space where the file system can clone."""
    if size >= LARGE_FILE_BYTES:
        with contextlib.suppress(OSError):
            fcntl.ioctl(target, FICLONE, source.fileno())
            return
    shutil.copyfileobj(source, target)
