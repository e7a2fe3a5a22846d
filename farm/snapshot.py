"""A build's private copy of its inputs, which later edits to the tree cannot reach."""

import os
import stat
import tempfile
import threading
from pathlib import Path

from farm.action import File, digest_of
from farm.errors import FarmError, InputError

MAX_FILE_BYTES = 2 << 30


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
        self._lock = threading.Lock()

    def add(self, data: bytes) -> str:
        digest = digest_of(data)
        with self._lock:
            if digest not in self._places:
                try:
                    offset = self._spool.seek(0, os.SEEK_END)
                    self._spool.write(data)
                    self._spool.flush()
                except OSError as error:
                    raise self._unwritable(error) from error
                self._places[digest] = offset, len(data)
        return digest

    def add_file(self, path: Path | str) -> File:
        try:
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_FILE_BYTES:
                raise InputError(f"{path} cannot be an input: only regular files of up to 2 GiB can.")
            with open(path, "rb") as file:
                data = file.read()
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Restore it or mend its mode.") from error
        return File(digest=self.add(data), executable=bool(status.st_mode & stat.S_IXUSR))

    def read(self, digest: str) -> bytes:
        offset, size = self._places[digest]
        with self._lock:
            self._spool.seek(offset)
            return self._spool.read(size)

    def __contains__(self, digest: str) -> bool:
        return digest in self._places

    def _unwritable(self, error: OSError) -> FarmError:
        """Its own error, since callers would blame an OSError on the file that they are adding."""
        place, setting = (self._folder, "FARM_HOME") if self._folder else (tempfile.gettempdir(), "TMPDIR")
        return FarmError(
            f"Cannot write to {place}: {error.strerror}. Make room, or set {setting} to a writable folder."
        )
