"""Keeps a repeated task to a share of one core."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class CpuThrottle:
    """Says when a task is due again. The more CPU time its last run took, the later that is."""

    def __init__(self, share_of_core: float, min_pause: float = 0) -> None:
        self._share_of_core, self._min_pause = share_of_core, min_pause
        self._due = 0.0

    @property
    def seconds_until_due(self) -> float:
        return max(0, self._due - time.monotonic())

    @property
    def is_due(self) -> bool:
        return not self.seconds_until_due

    @contextmanager
    def running(self) -> Iterator[None]:
        start = time.thread_time()
        yield
        used = time.thread_time() - start
        self._due = time.monotonic() + max(self._min_pause, used / self._share_of_core)
