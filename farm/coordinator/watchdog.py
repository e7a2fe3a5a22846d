"""Shows that a build is alive, and stops it when asked, while its loop is busy uploading or publishing."""

import signal
import threading
import time
from collections.abc import Callable

from farm.errors import FarmError
from farm.system.crashes import as_farm_error
from farm.system.interruption import INTERRUPT

# The loop first gets this many ticks to stop by itself.
TICKS_BEFORE_INTERRUPT = 2


class Interrupted(KeyboardInterrupt):
    """Leaves any call as Ctrl-C would, which all code is prepared for."""

    def __init__(self, cause: FarmError) -> None:
        self.cause = cause


class Watchdog:
    """Calls `look` each tick. If that raises, so does the loop that made this, wherever it is."""

    def __init__(self, look: Callable[[], None], tick: float) -> None:
        self._look, self._tick = look, tick
        self._error: FarmError | None = None
        self._may_interrupt = threading.current_thread() is threading.main_thread()
        if self._may_interrupt:
            signal.signal(INTERRUPT, self._interrupt)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def check(self) -> None:
        if self._error:
            raise self._error

    def stop_interrupting(self) -> None:
        self._may_interrupt = False

    def close(self) -> None:
        """Returns once it writes no more."""
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join()

    def _watch(self) -> None:
        failed_at = None
        while not self._closed.wait(self._tick):
            try:
                self._look()
            except Exception as error:
                self._error = self._error or as_farm_error(error)
                failed_at = failed_at or time.monotonic()
            is_due = failed_at and time.monotonic() - failed_at > TICKS_BEFORE_INTERRUPT * self._tick
            if is_due and self._may_interrupt:
                signal.pthread_kill(threading.main_thread().ident or 0, INTERRUPT)

    def _interrupt(self, *_: object) -> None:
        if self._may_interrupt and self._error:
            raise Interrupted(self._error)
