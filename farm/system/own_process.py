"""Linux's settings for a daemon that runs other people's programs."""

import contextlib
import ctypes
import os

PR_SET_DUMPABLE = 4
PR_SET_CHILD_SUBREAPER = 36
# Linux's __WNOTHREAD.
OWN_THREAD_ONLY = 0x20000000


def keep_memory_private() -> None:
    """Other processes of the same user then cannot read this one's memory, variables or open files."""
    _prctl(PR_SET_DUMPABLE, 0)


def adopt_orphans() -> None:
    """Makes this process the parent of orphans, so that it reaps bubblewrap's and learns their memory."""
    _prctl(PR_SET_CHILD_SUBREAPER, 1)


def reap_orphans() -> None:
    """For the main thread, which Linux makes their parent. It must not be waiting for a child of its own."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG | OWN_THREAD_ONLY)[0]:
            pass


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
