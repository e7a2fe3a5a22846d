"""Reads a program's log, however large it grew, and while it grows."""

import os
import threading
from collections.abc import Callable
from typing import IO

from farm.board.messages import LOG_BYTES_KEPT
from farm.cann.compiler.log import SIGNIFICANT, UNLOADABLE

KEPT_AT_EACH_END = 1 << 20
KEPT_LINES_BETWEEN = 200
MAX_LINE_LENGTH = 1 << 16
# A longer line is read in pieces, and a message may lie across two.
OVERLAP = 200


def read_clipped(file: IO[bytes]) -> str:
    """Both ends, and from between them the lines that could change a verdict."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    if size <= 3 * KEPT_AT_EACH_END:
        return file.read().decode(errors="replace")
    parts = [file.read(KEPT_AT_EACH_END), file.readline(MAX_LINE_LENGTH)]
    between: list[bytes] = []
    end_of_last = "" if parts[-1].endswith(b"\n") else parts[-1][-OVERLAP:].decode(errors="replace")
    while file.tell() < size - KEPT_AT_EACH_END:
        line = file.readline(MAX_LINE_LENGTH)
        # However many errors come first, the one line that betrays a wrong kernel is kept.
        text = end_of_last + line.decode(errors="replace")
        end_of_last = "" if line.endswith(b"\n") else text[-OVERLAP:]
        if SIGNIFICANT.search(text) and (len(between) < KEPT_LINES_BETWEEN or UNLOADABLE in text):
            between[KEPT_LINES_BETWEEN:] = []
            between.append(text.removesuffix("\n").encode() + b"\n")
    parts += [b"[farm: log clipped from here]\n", *between, b"[farm: log clipped up to here]\n"]
    parts += [end_of_last.encode(), file.read()]
    return b"".join(parts).decode(errors="replace")


class GrowingLog:
    """Lets another thread read what a running program has printed."""

    def __init__(self, file: IO[bytes], reword: Callable[[str], str]) -> None:
        self._file: IO[bytes] | None = file
        self._reword = reword
        self._position = self._size = 0
        self._lock = threading.Lock()

    def close(self) -> None:
        """The file's descriptor may be another's from now on."""
        with self._lock:
            self._file = None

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
