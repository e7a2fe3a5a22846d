"""Reads a program's log while it grows, and adds to it."""

import contextlib
import os
import threading
from collections.abc import Callable
from typing import IO

from farm.board.messages import LOG_BYTES_KEPT


class GrowingLog:
    """Lets other threads use the log of a running program."""

    def __init__(self, file: IO[bytes], reword: Callable[[str], str]) -> None:
        self._file: IO[bytes] | None = file
        self._reword = reword
        self._position = self._size = 0
        self._lock = threading.Lock()

    def close(self) -> None:
        """The file's descriptor may be another's from now on."""
        with self._lock:
            self._file = None

    def write(self, text: str) -> None:
        """The program shares the descriptor's position, so neither overwrites the other."""
        with self._lock, contextlib.suppress(OSError):
            if self._file:
                os.write(self._file.fileno(), text.encode(errors="replace"))

    def read_new(self) -> tuple[int, str]:
        """The number of new bytes that are skipped for being too many, and the text after them."""
        with self._lock:
            if not self._file:
                return 0, ""
            size = os.fstat(self._file.fileno()).st_size
            start = max(self._position, size - LOG_BYTES_KEPT)
            data = os.pread(self._file.fileno(), max(0, size - start), start)
        # Half a line may end in half a path or character. It waits for the rest, but only once.
        if size != self._size and self._size <= start + len(whole := data[: data.rfind(b"\n") + 1]):
            data = whole
        skipped, self._position, self._size = start - self._position, start + len(data), size
        return skipped, self._reword(data.decode(errors="replace"))
