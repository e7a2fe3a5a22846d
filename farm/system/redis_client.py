"""A connection to Redis that outlasts an outage, and explains one that lasts too long."""

import time
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from farm.errors import FarmError, InputError
from farm.system.logging import log, redact, redact_url

T = TypeVar("T")

SOCKET_TIMEOUT = 5
RETRY_PAUSE = 0.2
# Replies that mean "not now". Inside a script they arrive as general errors, so the text decides.
_PASSING_REFUSALS = {
    "not allowed when used memory": "is full. Raise its maxmemory, or run `farm cache gc --limit SIZE`",
    "MISCONF": "cannot save its data. Free its disk",
    "read only replica": "is a read-only replica. Name the primary",
    "BUSY": "is stuck in a script. Run SCRIPT KILL on it",
}


class RedisUnavailable(FarmError):
    """Redis does not answer, or refuses for a reason that may pass."""


class RedisClient:
    def __init__(self, url: str, retry_seconds: float) -> None:
        self.url = url
        self.address = redact_url(url)
        self.retry_seconds = retry_seconds
        self._reached = False
        self._complained = False
        try:
            _refuse_cut_password(url)
            self.redis: Any = redis.Redis.from_url(
                url,
                protocol=2,
                socket_timeout=SOCKET_TIMEOUT,
                socket_connect_timeout=SOCKET_TIMEOUT,
                retry=Retry(NoBackoff(), 0),
                max_connections=4096,
            )
            self.redis.connection_pool.make_connection()
        except (ValueError, TypeError, redis.RedisError):
            # The library's message can quote a part of the password.
            raise InputError(
                f"{self.address} is not a valid Redis URL. Write redis://[USER:PASSWORD@]HOST:PORT/DB, "
                "with any / # ? or @ in the password percent-encoded."
            ) from None

    def call(self, operation: Callable[[], T]) -> T:
        """Repeats an idempotent operation until it works. A Redis that never answered is not waited for."""
        start = time.monotonic()
        while True:
            try:
                return self.once(operation)
            except RedisUnavailable as error:
                waited = time.monotonic() - start
                if not self._reached or not self.retry_seconds:
                    raise
                if waited >= self.retry_seconds:
                    raise RedisUnavailable(f"{error} Gave up after {waited:.0f} s (redis_grace).") from error
                time.sleep(RETRY_PAUSE)

    def once(self, operation: Callable[[], T]) -> T:
        try:
            answer = operation()
        except redis.RedisError as error:
            problem = self._explain(error)
            if (
                self._reached
                and self.retry_seconds
                and not self._complained
                and isinstance(problem, RedisUnavailable)
            ):
                self._complained = True
                log.warning("redis_away", cause=str(problem))
            raise problem from error
        if self._complained:
            log.info("redis_back", address=self.address)
        self._reached, self._complained = True, False
        return answer

    def _explain(self, error: redis.RedisError) -> FarmError:
        subject, cause = f"Redis at {self.address}", redact(str(error)).rstrip(".")
        if isinstance(error, redis.AuthenticationError | redis.exceptions.NoPermissionError):
            return FarmError(f"{subject} refused access: {cause}. Check the URL's user, password and ACL.")
        if isinstance(error, redis.ConnectionError | redis.TimeoutError):
            return RedisUnavailable(
                f"{subject} is unreachable: {cause}. Check the URL, and that it is running."
            )
        for sign, meaning in _PASSING_REFUSALS.items():
            if sign in cause:
                return RedisUnavailable(f"{subject} {meaning}.")
        return FarmError(f"{subject} refused a command: {cause}. Run `farm doctor`.")


def _refuse_cut_password(url: str) -> None:
    """A raw / # or ? ends the login early, and pieces of it would be shown as a host, port or path."""
    if url.count("@") != urlsplit(url).netloc.count("@"):
        raise ValueError
