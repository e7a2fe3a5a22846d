"""A store's bytes in a directory, local or shared. A file's time stamp is its last use."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from farm.errors import FarmError
from farm.store.backend import FORMAT, Namespace, StoredEntry
from farm.system.files import read_file, write_atomically

_KEY = re.compile(r"\.?[\w-][\w.-]*")
_SHARING = "Let all of its users write all of it, with `setfacl -R -m g:GROUP:rwX,d:g:GROUP:rwX`"


class DirectoryBackend:
    def __init__(self, folder: Path) -> None:
        self.address = str(folder)

    def now(self) -> float:
        with self._explained():
            os.makedirs(self.address, exist_ok=True)
            os.utime(self.address)
            return os.stat(self.address).st_mtime

    def read(self, namespace: Namespace, keys: Sequence[str]) -> list[bytes | None]:
        with self._explained():
            return [_read(self._path(namespace, key)) for key in keys]

    def write(self, namespace: Namespace, values: Mapping[str, bytes]) -> None:
        with self._explained():
            for key, data in values.items():
                write_atomically(self._path(namespace, key), data)

    def touch(self, namespace: Namespace, keys: Sequence[str]) -> list[bool]:
        with self._explained():
            return [_touch(self._path(namespace, key)) for key in keys]

    def entries(self, namespace: Namespace) -> list[StoredEntry]:
        found = []
        for folder, _, names in os.walk(f"{self.address}/{FORMAT}/{namespace}"):
            for name in filter(_KEY.fullmatch, names):
                with self._explained(), contextlib.suppress(FileNotFoundError):
                    status = os.stat(f"{folder}/{name}")
                    # A killed writer's temporary file is listed by its folder, so that it can be removed.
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

    def _path(self, namespace: Namespace, key: str) -> str:
        if not _KEY.fullmatch(key):
            raise ValueError(f"{key!r} is not a key of the store")
        return f"{self.address}/{FORMAT}/{namespace}/{key[:2]}/{key[2:] if key.endswith('.tmp') else key}"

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


def _read(path: str) -> bytes | None:
    try:
        return read_file(path)
    except FileNotFoundError:
        return None


def _touch(path: str) -> bool:
    try:
        os.utime(path)
    except FileNotFoundError:
        return False
    except PermissionError:  # Another user's file can be read without being marked.
        return os.path.exists(path)
    return True
