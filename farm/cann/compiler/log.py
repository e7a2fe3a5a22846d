"""How asc_opc is called safely, and what its log tells that its exit status does not."""

import os
import re
from dataclasses import dataclass
from typing import IO

EXCERPT_LINES = 25
EXCERPT_WIDTH = 400
MESSAGE_WIDTH = 2000
KEPT_AT_EACH_END = 1 << 20
KEPT_LINES_BETWEEN = 200
MAX_LINE_LENGTH = 1 << 16
# A longer line is read in pieces, and a message may lie across two.
OVERLAP = 200

# With this, and exit status 1, the compiler leaves out a kernel that --tiling_key does not concern.
NO_GIVEN_KEY = "None of the given tiling keys are in the supported list"

# Both compilers say this only when they load a tiling library. asc_opc then adds the path.
UNLOADABLE = "An OSError occurred: "
_KILLED = "|".join(
    (
        r"\*\*\* [^*]*(?:Killed|Error 137)\b",  # make
        r"unable to execute command: Killed",  # clang
        r"Killed signal terminated program",  # gcc
        r"line \d+: +\d+ Killed\b",  # bash
        r"^Killed\r?$",  # sh
    )
)
_DISK_FULL = r"No space left on device|Disk quota exceeded"
_DIAGNOSTIC = r":\d+: error:|fatal error:"
# Searched for in one line at a time. None of these reads a part of it again and again, however long it is.
SIGNIFICANT = re.compile("|".join((UNLOADABLE, _KILLED, _DISK_FULL, _DIAGNOSTIC)))
_HOST_FAULT = re.compile("|".join((UNLOADABLE, _KILLED, _DISK_FULL)))
_LEADS_IN = re.compile(r"In file included from |\s+from \S+:\d+[,:]$|\S+: In ")
_FOLLOWS = re.compile(r"\s|\S+:\d+: note:")
_IN_A_SYSTEM_HEADER = r"^/[^:]*(?:usr/(?:local/)?include|include/c\+\+|lib(?:64)?/gcc)/"
# C++'s own headers have no suffix. The rest are those of C and of Linux.
_SYSTEM_HEADER_NAME = (
    r"[a-z_]+|(?:sys|bits|gnu|asm|asm-generic|linux|ext)/\S+|(?:std[a-z-]*|assert|ctype|dlfcn|endian|errno|fcntl|"
    r"features|float|inttypes|limits|locale|math|pthread|signal|strings?|time|unistd|wchar)\.h"
)
_ABOUT_A_SYSTEM_HEADER = re.compile(
    rf"{_IN_A_SYSTEM_HEADER}|fatal error: '?(?:{_SYSTEM_HEADER_NAME})(?:' file not found|: No such file)"
)


def is_about_a_system_header(diagnostic: str) -> bool:
    """No fingerprint covers those, and a source that lacks any other header has most likely misspelled it."""
    return bool(_ABOUT_A_SYSTEM_HEADER.search(diagnostic))


@dataclass(frozen=True)
class LogFindings:
    """The first line of each kind."""

    unloadable: str | None
    killed: str | None
    disk_full: str | None
    diagnostic: str | None

    @property
    def may_blame_the_host(self) -> bool:
        """Compilers say "fatal" of a file that they cannot find or read."""
        diagnostic = self.diagnostic or ""
        return "fatal error:" in diagnostic or is_about_a_system_header(diagnostic)


def read_clipped(file: IO[bytes], start: int = 0) -> str:
    """Both ends, and from between them the lines that could change a verdict."""
    size = file.seek(0, os.SEEK_END)
    file.seek(start)
    if size - start <= 3 * KEPT_AT_EACH_END:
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


def read_log(text: str) -> LogFindings:
    lines = [line.strip() for line in text.splitlines() if SIGNIFICANT.search(line)]
    # Compilers also say "fatal error:" of a full disk or a killed child, where the source is not at fault.
    about_source = [line for line in lines if not _HOST_FAULT.search(line)]
    return LogFindings(
        unloadable=_first(UNLOADABLE, lines),
        killed=_first(_KILLED, lines),
        disk_full=_first(_DISK_FULL, lines),
        diagnostic=_first(_DIAGNOSTIC, about_source),
    )


def _first(pattern: str, lines: list[str]) -> str | None:
    return next((_shortened(line, MESSAGE_WIDTH) for line in lines if re.search(pattern, line)), None)


def _shortened(line: str, width: int) -> str:
    """Keeps the part that matters, which may follow a long stretch of progress marks."""
    if len(line) <= width:
        return line
    found = SIGNIFICANT.search(line)
    start = max(0, found.start() - width * 3 // 4) if found else 0
    return ("..." if start else "") + line[start : start + width] + ("..." if line[start + width :] else "")


def excerpt(text: str) -> str:
    """The few lines of any program's log that a user needs: its errors in context, or else its end."""
    lines = [line.rstrip() for line in text.splitlines() if line.strip()]
    chosen: list[str] = []
    # Each tiling key is compiled apart, so one mistake is reported many times.
    reported = set()
    for number, line in enumerate(lines):
        if len(chosen) < EXCERPT_LINES and line not in reported and SIGNIFICANT.search(line):
            reported.add(line)
            chosen += _in_context(lines, number)
    shown = chosen[:EXCERPT_LINES] or lines[-EXCERPT_LINES:]
    return "\n".join(_shortened(line, EXCERPT_WIDTH) for line in shown)


def _in_context(lines: list[str], number: int) -> list[str]:
    start, end = number, number + 1
    while start > max(0, number - 3) and _LEADS_IN.match(lines[start - 1]):
        start -= 1
    while end < min(len(lines), number + 7) and not SIGNIFICANT.search(lines[end]):
        # Older clangs quote the source line without a margin; the caret below it gives it away.
        quoted = "".join(lines[end + 1 : end + 2]).lstrip(" ~").startswith("^")
        if not (quoted or _FOLLOWS.match(lines[end]) or lines[end].startswith(("^", "~"))):
            break
        end += 1
    return lines[start:end]
