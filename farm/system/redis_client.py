"""A connection to Redis that outlasts an outage, and explains one that lasts too long."""

import re
import socket
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from farm.errors import FarmError
from farm.system.logging import redact, short_url
from farm.system.redis_program import OLDEST_REDIS, is_at_least
from farm.system.redis_url import connection_options, invalid_url
from farm.system.retrying import RetryingClient, Unavailable

T = TypeVar("T")

SOCKET_TIMEOUT = 5
RETRY_PAUSE = 0.2
# A larger command is sent in pieces, and only a lack of progress cuts it.
LARGE_COMMAND_BYTES = 16 << 10
PIECE_BYTES = 64 << 10
NO_PROGRESS_SECONDS = 30
# Linux's number. conda's Python is built against old headers, and has no name for it.
TCP_NOTSENT_LOWAT = 25
# With a large send buffer, Linux would take megabytes at once, and their progress could not be seen.
_SMALL_SEND_BUFFER = {TCP_NOTSENT_LOWAT: 128 << 10}
_REPLICA = "is a replica. If no switch-over is under way, name the primary"
# Replies that mean "not now". Inside a script they arrive as general errors, so the text decides.
_PASSING_REFUSALS = {
    "not allowed when used memory": "is full. "
    "Raise its maxmemory, or if the store is in it, run `farm cache gc --limit SIZE`",
    "MISCONF": "cannot save its data. Free its disk",
    "read only replica": _REPLICA,
    "UNBLOCKED": _REPLICA,
    "Link with MASTER is down": _REPLICA,
    "stale replica": _REPLICA,
    "NOREPLICAS": "has too few replicas to accept writes. Check them, and its min-replicas-to-write",
    "BUSY": "is stuck in a script. Run SCRIPT KILL on it",
    "loading the dataset": "is still loading its data",
    "No matching script": "keeps losing its scripts. Check what runs SCRIPT FLUSH on it",
    "max number of clients": "has too many clients. Raise its maxclients",
}


class RedisUnavailable(Unavailable):
    """Redis does not answer, or refuses for a reason that may pass."""


class _SendsInPieces:
    """Sends a large command in pieces. redis-py's timeout is for a whole value, however slow the link is."""

    _sock: socket.socket
    socket_timeout: float

    def send_packed_command(self, command: Sequence[bytes], check_health: bool = True) -> None:
        connection: Any = super()
        connection.connect()
        is_large = sum(map(len, command)) > LARGE_COMMAND_BYTES
        # The long timeout also holds for the answer, since the command may still lie in buffers.
        timeout = max(self.socket_timeout, NO_PROGRESS_SECONDS if is_large else 0)
        if self._sock.gettimeout() != timeout:
            self._sock.settimeout(timeout)
        connection.send_packed_command(_pieces(command) if is_large else command, check_health)


def _pieces(command: Sequence[bytes]) -> list[memoryview]:
    starts = ((part, start) for part in command for start in range(0, len(part), PIECE_BYTES))
    return [memoryview(part)[start : start + PIECE_BYTES] for part, start in starts]


class RedisClient(RetryingClient):
    def __init__(self, url: str, retry_seconds: float) -> None:
        super().__init__("redis", short_url(url), retry_seconds, RETRY_PAUSE)
        self.url = url
        # None until it has answered, and empty if it does not tell.
        self._version: str | None = None
        # This is where redis-py takes TCP's options.
        tcp: Any = {"socket_keepalive": True, "socket_keepalive_options": _SMALL_SEND_BUFFER}
        try:
            pool = redis.ConnectionPool(
                **connection_options(url),
                protocol=2,
                socket_timeout=SOCKET_TIMEOUT,
                socket_connect_timeout=SOCKET_TIMEOUT,
                retry=Retry(NoBackoff(), 0),
                max_connections=4096,
                **({} if url.startswith("unix:") else tcp),
            )
            pool.connection_class = type("Connection", (_SendsInPieces, pool.connection_class), {})
            pool.make_connection()
        except (ValueError, TypeError, redis.RedisError):
            raise invalid_url(url) from None
        self.redis: Any = redis.Redis.from_pool(pool)

    def require_version(self, oldest: tuple[int, int], needed_by: str) -> None:
        self.call(lambda: self._check_version(oldest, needed_by))

    def call(self, operation: Callable[[], T]) -> T:
        """Repeats an idempotent operation until it works."""
        return self._retry(lambda: self._attempt(operation))

    def once(self, operation: Callable[[], T]) -> T:
        return self._try(lambda: self._attempt(operation))

    def _attempt(self, operation: Callable[[], T]) -> T:
        try:
            self._check_version(OLDEST_REDIS, "farm")
            return operation()
        except redis.RedisError as error:
            if refusal := _passing_refusal(error):
                self._reached = True
            if refusal == _REPLICA:
                # The same address may lead to the new primary by now.
                self.redis.connection_pool.disconnect(inuse_connections=False)
            raise self._explain(error) from error

    def _check_version(self, oldest: tuple[int, int], needed_by: str) -> None:
        """An old Redis would refuse only some commands, in words that do not give the cause."""
        if self._version is None:
            try:
                self._version = str(self.redis.info("server").get("redis_version", ""))
            except redis.ResponseError as error:
                if _passing_refusal(error):
                    raise
                self._version = ""
        if self._version and not is_at_least(self._version, oldest):
            needed = ".".join(map(str, oldest))
            raise FarmError(
                f"Redis at {self.address} has version {self._version}, and {needed_by} needs {needed} or "
                "later. Upgrade it, or use Valkey."
            )

    def _explain(self, error: redis.RedisError) -> FarmError:
        subject, cause = f"Redis at {self.address}", redact(str(error)).rstrip(".")
        if isinstance(error, redis.AuthenticationError | redis.exceptions.NoPermissionError):
            return FarmError(f"{subject} refused access: {cause}. Check the URL's user, password and ACL.")
        if refusal := _passing_refusal(error):
            return RedisUnavailable(f"{subject} {refusal}.")
        if found := re.search(r"certificate verify failed: ([^(]+)", cause):
            return RedisUnavailable(
                f"{subject} has a certificate that is refused: {found[1].strip(' .')}. "
                "Take the whole URL from its join.env again, and check this host's clock."
            )
        if isinstance(error, redis.ConnectionError | redis.TimeoutError):
            return RedisUnavailable(
                f"{subject} is unreachable: {cause}. Check the URL, and that it is running."
            )
        return FarmError(f"{subject} refused a command: {cause}. Run `farm doctor`.")


def _passing_refusal(error: redis.RedisError) -> str | None:
    # A pipeline's error starts by quoting its command, which may hold users' text.
    text = str(error).rpartition("of pipeline caused error: ")[2]
    return next((meaning for sign, meaning in _PASSING_REFUSALS.items() if sign in text), None)
