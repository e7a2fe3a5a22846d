"""A small process that outlives its parent just long enough to kill what the parent started.

It waits for its standard input to close, which happens however the parent ends. Run as a script, it
needs only the standard library and `removal.py`.
"""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import time
import zlib
from collections.abc import Callable

# Each program of a worker gets a number of its own as its limit on file locks, which Linux has long ignored.
# Unlike a group, a session or a variable, all that the program starts inherits that, daemons too.
RLIMIT_LOCKS = 10
MARKS_PER_FOLDER = 1 << 30
_unkillable: set[int] = set()


class Guardian:
    """Guards the process groups that it is told of, and every process that `kill_within(folder)` finds.

    The second kind covers a child that was started but not yet reported, or that left its group.
    """

    def __init__(self, folder: os.PathLike[str]) -> None:
        self.marks = _marks_of(folder)
        command = [sys.executable, "-IS", __file__, os.fspath(folder)]
        # Without the parent's TMPDIR, so that the guardian of the parent lets it finish.
        env = {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, bufsize=0, cwd="/", env=env, start_new_session=True
        )

    def watch(self, group: int) -> None:
        self._tell(group)

    def forget(self, group: int) -> None:
        self._tell(-group)

    def close(self) -> None:
        """Kills whatever is left, and removes the folder."""
        self._process.communicate()

    def _tell(self, number: int) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError, ValueError):
            self._process.stdin.write(b"%d\n" % number)


def kill_group(group: int, number: int = signal.SIGKILL) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)


def kill_within(folder: os.PathLike[str] | str) -> None:
    """Kills every process that has one of the folder's marks, or a TMPDIR within it."""
    marks, variable = _marks_of(folder), b"\0TMPDIR=" + os.fsencode(folder) + b"/"
    kill_where(lambda pid: mark_of(pid) in marks or variable in b"\0" + _read(pid, "environ"))


def kill_where(condition: Callable[[int], bool]) -> None:
    """Waits a while for them to go, but only once for one that hangs in a driver."""
    for _ in range(500):
        found = set()
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            try:
                if condition(pid):
                    os.kill(pid, signal.SIGKILL)
                    if not _read(pid, "stat").rpartition(b") ")[2].startswith(b"Z"):
                        found.add(pid)
            except OSError:
                continue
        if found <= _unkillable:
            return
        time.sleep(0.01)
    _unkillable.update(found)


def mark_of(pid: int) -> int:
    return resource.prlimit(pid, RLIMIT_LOCKS)[0]


def _marks_of(folder: os.PathLike[str] | str) -> range:
    first = (1 + zlib.crc32(os.fsencode(folder))) * MARKS_PER_FOLDER
    return range(first, first + MARKS_PER_FOLDER)


def _read(pid: int, name: str) -> bytes:
    with open(f"/proc/{pid}/{name}", "rb") as file:
        return file.read()


def _guard(folder: str, remove_tree: Callable[[str], None]) -> None:
    # A service manager signals every process of a unit, and this one has to be the last.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    groups: set[int] = set()
    for told in map(int, sys.stdin):
        if told > 0:
            groups.add(told)
        else:
            groups.discard(-told)
    for group in groups:
        kill_group(group)
    # A child that was just forked shows its own environment only once it has started its program.
    time.sleep(0.02)
    kill_within(folder)
    remove_tree(folder)


if __name__ == "__main__":
    # Last on the path, since a neighbour has the name of a standard module.
    sys.path.append(os.path.dirname(__file__))
    _guard(sys.argv[1], __import__("removal").remove_tree)
