"""When a worker that was told to stop hands its work back, and by when it must have gone."""

import math
import os
import signal
import threading
import time
from collections.abc import Callable

# The time for handing back, which includes saving finished tiling keys, is a share of `stop_within`.
HAND_BACK_SHARE, LEAST_HAND_BACK_SECONDS, MOST_HAND_BACK_SECONDS = 0.25, 3, 30
LEAVING_SECONDS = 0.5


class StopRequest:
    """The first signal lets running steps go on for a while. Any other hands them back at once."""

    def __init__(self, on_signal: Callable[[], None], within: float, *, is_strict: bool) -> None:
        """`within` is the time from the first signal to the end. If it `is_strict`, nothing delays that."""
        self._is_strict = is_strict
        self.made = False
        self.hand_back_at = self.deadline = math.inf
        self._on_signal, self._within, self._has_had_signal = on_signal, within, False
        signal.signal(signal.SIGTERM, self._receive)
        signal.signal(signal.SIGINT, self._receive)
        # nohup asks that a closed terminal go unnoticed.
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            signal.signal(signal.SIGHUP, self._receive)

    def make(self, within: float) -> None:
        window = min(max(within * HAND_BACK_SHARE, LEAST_HAND_BACK_SECONDS), MOST_HAND_BACK_SECONDS)
        end = time.monotonic() + within
        self.hand_back_at, self.deadline = min(self.hand_back_at, end - window), min(self.deadline, end)
        self.made = True

    def _receive(self, number: int, _frame: object) -> None:
        # A terminal that closes sends SIGHUP twice: from the shell, and again when the shell has gone.
        is_urgent = self._has_had_signal and number != signal.SIGHUP
        self._has_had_signal = True
        self.make(LEAST_HAND_BACK_SECONDS if is_urgent else self._within)
        # The interrupted thread may hold a lock that the callback needs.
        threading.Thread(target=self._tell_and_enforce, daemon=True).start()

    def _tell_and_enforce(self) -> None:
        self._on_signal()
        if self._is_strict:
            # A call to a frozen Redis can hold up the daemon. Its guardian will end the steps and tidy up.
            time.sleep(max(0, self.deadline - time.monotonic()) + LEAVING_SECONDS)
            os._exit(0)
