"""Reads a program's log, however large it grew."""

import os
from typing import IO

from farm.cann.compiler.log import SIGNIFICANT

KEPT_AT_EACH_END = 1 << 20
KEPT_LINES_BETWEEN = 200
MAX_LINE_LENGTH = 1 << 16


def read_clipped(file: IO[bytes]) -> str:
    """Both ends, and from between them the lines that could change a verdict."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    if size <= 3 * KEPT_AT_EACH_END:
        return file.read().decode(errors="replace")
    parts = [file.read(KEPT_AT_EACH_END), file.readline(MAX_LINE_LENGTH)]
    between: list[bytes] = []
    while file.tell() < size - KEPT_AT_EACH_END:
        line = file.readline(MAX_LINE_LENGTH)
        # However many errors come first, the one line that betrays a wrong kernel is kept.
        if SIGNIFICANT.search(line) and (len(between) < KEPT_LINES_BETWEEN or b"when load tiling so" in line):
            between[KEPT_LINES_BETWEEN:] = []
            between.append(line)
    parts += [b"[farm: log clipped from here]\n", *between, b"[farm: log clipped up to here]\n", file.read()]
    return b"".join(parts).decode(errors="replace")
