"""How asc_opc is called safely, and what its log tells that its exit status does not."""

import hashlib
import re
import threading
from dataclasses import dataclass
from typing import IO

EXCERPT_LINES = 25
EXCERPT_WIDTH = 400
MESSAGE_WIDTH = 2000
KEPT_AT_EACH_END = 1 << 20
KEPT_LINES_BETWEEN = 200
# A long line is left out in pieces, and a message may lie across two.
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
# Each significant line has one of these, which are far quicker to search for.
_SIGNIFICANT_WORDS = (b"error:", b"Error", b"Killed", b"No space", b"Disk quota")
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
    """Hosts differ in those, and a source that lacks any other header has most likely misspelled it."""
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


class ClippedLog:
    """Of a log that is being written, keeps both ends, and the lines between that could change a verdict."""

    def __init__(self) -> None:
        self.size = 0
        self._start, self._end = bytearray(), bytearray()
        self._between: list[bytes] = []
        # The end of the last line that was left out, if the line goes on. None while nothing is left out.
        self._end_of_last: bytes | None = None
        self._left_out = hashlib.sha256()
        self._lock = threading.Lock()

    def write(self, data: bytes) -> None:
        with self._lock:
            room, self.size = KEPT_AT_EACH_END - len(self._start), self.size + len(data)
            self._start += data[:room]
            self._end += data[room:]
            while len(self._end) > 2 * KEPT_AT_EACH_END:
                self._leave_out(self._end.rfind(b"\n", 0, KEPT_AT_EACH_END) + 1 or KEPT_AT_EACH_END)

    def first(self, length: int) -> bytes:
        with self._lock:
            return bytes(self._start[:length])

    def latest(self, length: int) -> tuple[int, bytes]:
        """The size so far, and up to so many of the last bytes."""
        with self._lock:
            return self.size, bytes((self._start[-length:] + self._end[-length:])[-length:])

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")

    @property
    def data(self) -> bytes:
        with self._lock:
            middle = b""
            if self._end_of_last is not None:
                start, end = b"\n[farm: log clipped from here]\n", b"[farm: log clipped up to here]\n"
                middle = b"".join([start, *self._between, end, self._end_of_last])
            return bytes(self._start + middle + self._end)

    @property
    def digest_of_left_out(self) -> str:
        return "" if self._end_of_last is None else self._left_out.hexdigest()

    def _leave_out(self, length: int) -> None:
        before = _unfinished_line(self._start) if self._end_of_last is None else self._end_of_last
        self._left_out.update(self._end[:length])
        block = before + self._end[:length]
        del self._end[:length]
        self._end_of_last = _unfinished_line(block)
        # However many errors come first, the one line that betrays a wrong kernel is kept.
        has_room = len(self._between) < KEPT_LINES_BETWEEN
        if not any(word in block for word in (_SIGNIFICANT_WORDS if has_room else [UNLOADABLE.encode()])):
            return
        for line in block.decode(errors="replace").split("\n"):
            if SIGNIFICANT.search(line) and (len(self._between) < KEPT_LINES_BETWEEN or UNLOADABLE in line):
                self._between[KEPT_LINES_BETWEEN:] = [f"{_shortened(line, MESSAGE_WIDTH)}\n".encode()]


def _unfinished_line(data: bytes | bytearray) -> bytes:
    return bytes(data[-OVERLAP:]).rpartition(b"\n")[2]


def read_clipped(file: IO[bytes], start: int = 0) -> str:
    log = ClippedLog()
    file.seek(start)
    while data := file.read(KEPT_AT_EACH_END):
        log.write(data)
    return log.text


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
