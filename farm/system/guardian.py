"""A small process that outlives its parent just long enough to kill what the parent started.

It waits for its standard input to close, which happens however the parent ends. Run as a script, it
needs only the standard library.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time


class Guardian:
    """Guards the process groups that it is told of, and every process whose TMPDIR is within `folder`.

    The second kind covers a child that was started but not yet reported, or that left its group.
    """

    def __init__(self, folder: os.PathLike[str]) -> None:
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
    """Kills every process whose TMPDIR is within the folder, and waits a while for them to go."""
    mark = b"\0TMPDIR=" + os.fsencode(folder) + b"/"
    for _ in range(500):
        found = False
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as environ:
                if mark in b"\0" + environ.read():
                    found = True
                    os.kill(int(pid), signal.SIGKILL)
        if not found:
            return
        time.sleep(0.01)


def _guard(folder: str) -> None:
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
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _guard(sys.argv[1])
