"""The signal by which a build's watchdog stops its loop, and a way to make that wait."""

import contextlib
import signal
from collections.abc import Iterator

INTERRUPT = signal.SIGUSR2


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """For the moment between removing a user's old files and putting the new ones in their place."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [INTERRUPT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
