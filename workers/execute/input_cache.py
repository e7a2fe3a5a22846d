"""A worker's local copy of inputs, from which sandboxes are filled."""

import contextlib
import fcntl
import os
import shutil
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Set
from pathlib import Path
from typing import BinaryIO, NamedTuple

from farm.store.reader import MissingBlob
from farm.store.store import Store
from farm.system.content import Content, size_of, write_content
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
        # Slots that start together fetch each file once. These are on their way.
        self._fetching: set[str] = set()
        self._lock = threading.Condition()

    def copy(self, digests: Mapping[str, str]) -> None:
        """Writes each digest's contents to its path. Never a link, which root could write through."""
        self._fetch(set(digests.values()))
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
        while True:
            with self._lock:
                self._check(digest)
                if digest in self._entries:
                    self._entries.move_to_end(digest)
                    return open(f"{self._folder}/{digest}", "rb", buffering=0), self._entries[digest].size
            self._fetch({digest})

    def _fetch(self, wanted: Set[str]) -> None:
        """The large files come last and one by one, so that only a slot that needs one waits for it."""
        try:
            large = []
            for digests in self._claims(wanted):
                with self._claimed(digests):
                    for digest, content in zip(digests, self._store.blobs(digests), strict=True):
                        if isinstance(content, bytes) or len(digests) == 1:
                            self._write(digest, content)
                        else:
                            large.append(digest)
            for digest in large:
                self._fetch({digest})
        except MissingBlob:
            # All that is corrupt goes now, so that the coordinator has to send inputs again only once.
            self._store.unreadable(digest for digest in wanted if digest not in self._entries)
            raise

    def _claims(self, wanted: Set[str]) -> Iterator[list[str]]:
        """Those that no other slot has fetched or is fetching, until none is left."""
        left = set(wanted)
        while True:
            with self._lock:
                while (left := {d for d in left if d not in self._entries}) and left <= self._fetching:
                    self._lock.wait()
                if not left:
                    return
                claimed = left - self._fetching
                self._fetching |= claimed
            left -= claimed
            yield list(claimed)

    @contextlib.contextmanager
    def _claimed(self, digests: list[str]) -> Iterator[None]:
        try:
            self._folder.mkdir(exist_ok=True)
            yield
        finally:
            with self._lock:
                self._fetching.difference_update(digests)
                self._lock.notify_all()

    def _write(self, digest: str, content: Content) -> None:
        path = self._folder / digest
        try:
            write_content(path, content)
            path.chmod(0o444)
            # File times are coarse. From a time long past, even the earliest write makes a difference.
            os.utime(path, ns=(0, 0))
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        with self._lock:
            self._entries[digest] = _CachedFile(size_of(content), stamp(path))
            self._total += size_of(content)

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
