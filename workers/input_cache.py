"""A worker's local copy of inputs, from which sandboxes are filled."""

import contextlib
import errno
import os
import shutil
import threading
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path

from farm.action import File
from farm.store.store import MissingBlob, Store

FETCH_BATCH = 32


class InputCache:
    """Read-only files by digest, the least recently used of which go when there are too many bytes."""

    def __init__(self, store: Store, folder: Path, limit: int) -> None:
        self._store = store
        self._folder = folder
        self._limit = limit
        self._sizes: OrderedDict[str, int] = OrderedDict()
        self._total = 0
        # Held while fetching too, so that slots which start together fetch a large library once.
        self._lock = threading.Lock()
        folder.mkdir()

    def place(self, files: Mapping[str, File], root: str, *, writable: bool) -> None:
        """Hard links, since scripts resolve symlinks and would look outside; or copies, if `writable`."""
        with self._lock:
            self._fetch({file.digest for file in files.values()})
            for path, file in files.items():
                source, target = f"{self._folder}/{file.digest}", f"{root}/{path}"
                if writable or not _link(source, target):
                    shutil.copyfile(source, target)
                    os.chmod(target, 0o755 if file.executable else 0o644)
            self._shrink(self._limit)

    def clear(self) -> None:
        with self._lock:
            self._shrink(0)

    def _fetch(self, digests: set[str]) -> None:
        absent = [digest for digest in digests if digest not in self._sizes]
        try:
            for start in range(0, len(absent), FETCH_BATCH):
                batch = absent[start : start + FETCH_BATCH]
                for digest, data in zip(batch, self._store.get_many(batch), strict=True):
                    self._write(digest, data)
        except MissingBlob:
            # All that is corrupt goes now, so that the coordinator has to send inputs again only once.
            self._store.unreadable(absent)
            raise
        for digest in digests:
            self._sizes.move_to_end(digest)

    def _write(self, digest: str, data: bytes) -> None:
        path = self._folder / digest
        try:
            path.write_bytes(data)
            path.chmod(0o444)
        except OSError:
            path.unlink(missing_ok=True)
            raise
        self._sizes[digest] = len(data)
        self._total += len(data)

    def _shrink(self, limit: int) -> None:
        while self._sizes and (self._total > limit or not limit):
            digest, size = self._sizes.popitem(last=False)
            self._total -= size
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._folder / digest)


def _link(source: str, target: str) -> bool:
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in (errno.EMLINK, errno.EPERM, errno.EOPNOTSUPP):
            raise
        return False
    return True
