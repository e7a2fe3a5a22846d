"""Waits out an outage of a service, for the Redis and S3 clients."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from farm.errors import FarmError
from farm.system.logging import log

T = TypeVar("T")


class Unavailable(FarmError):
    """A service does not answer, or refuses for a reason that may pass."""


class RetryingClient:
    """`kind` is "redis" or "bucket". It starts the names of the log's events and of the `_grace` setting."""

    def __init__(self, kind: str, address: str, retry_seconds: float, pause: float) -> None:
        self.address, self.retry_seconds = address, retry_seconds
        self._kind, self._pause = kind, pause
        self._reached = self.is_away = False

    def _retry(self, attempt: Callable[[], T]) -> T:
        """Repeats the attempt until it works. A service that has never answered is not waited for."""
        start = time.monotonic()
        while True:
            try:
                return self._try(attempt)
            except Unavailable as error:
                if not (self._reached and self.retry_seconds):
                    raise
                if (waited := time.monotonic() - start) >= self.retry_seconds:
                    self._gave_up()
                    raise type(error)(f"{error} Gave up after {waited:.0f} s ({self._kind}_grace).") from None
                time.sleep(self._pause)

    def _gave_up(self) -> None: ...

    def _try(self, attempt: Callable[[], T]) -> T:
        """Makes one attempt, and logs the start and the end of an outage."""
        try:
            answer = attempt()
        except Unavailable as error:
            if self._reached and self.retry_seconds and not self.is_away:
                self.is_away = True
                log.warning(f"{self._kind}_away", cause=str(error))
            raise
        if self.is_away:
            log.info(f"{self._kind}_back", address=self.address)
        self._reached, self.is_away = True, False
        return answer


@contextlib.contextmanager
def tolerating(effect: str, warn: Callable[[str], None]) -> Iterator[None]:
    """For what a build can do without. An outage has been waited out by then, and would stop it anyway."""
    try:
        yield
    except Unavailable:
        raise
    except FarmError as error:
        warn(f"{effect}. {error}")
