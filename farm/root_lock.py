"""Lets one process at a time write to an output root, a folder of jobs' outputs or an archive."""

import fcntl
import os
import time
from collections.abc import Callable
from pathlib import Path

POLL_SECONDS = 0.1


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
