"""Lets one process at a time write to an output root, a folder of jobs' outputs, an archive or a tree."""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

POLL_SECONDS = 0.1
# Names the tree whose `prepare` command is running. A farm within that command neither waits for the
# tree's lock nor runs the command again.
LOCKED_TREE = "FARM_LOCKED_TREE"


def lock_root(path: Path, holder: str, waiting_for: Callable[[str], None]) -> int:
    """Returns the descriptor that holds the lock. `waiting_for` is told of each other holder met."""
    told = ""
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            other = os.read(lock, 1000).decode(errors="replace")
            os.close(lock)
            if other and other != told:
                told = other
                waiting_for(other)
            time.sleep(POLL_SECONDS)
            continue
        os.write(lock, holder.encode())
        os.ftruncate(lock, len(holder.encode()))
        return lock


@contextlib.contextmanager
def tree_lock(root: Path, say: Callable[[str], None], *, preparing: bool) -> Iterator[None]:
    """Several builds may read a tree at once, but none while it is prepared.

    The folder itself is locked, since a prepare command may delete any file under build/.
    """
    folder, kind = os.open(root, os.O_RDONLY), fcntl.LOCK_EX if preparing else fcntl.LOCK_SH
    try:
        # Some network file systems cannot lock a folder.
        with contextlib.suppress(OSError):
            try:
                if os.environ.get(LOCKED_TREE) != str(root):
                    fcntl.flock(folder, kind | fcntl.LOCK_NB)
            except BlockingIOError:
                say(f"Waiting for another farm, which is preparing or reading {root}.")
                fcntl.flock(folder, kind)
        yield
    finally:
        os.close(folder)
