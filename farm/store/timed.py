"""Limits the time that a remote cache can cost, whether it hangs or only trickles."""

import concurrent.futures
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeVar, cast

from farm.errors import FarmError
from farm.store.backend import CHUNK_BYTES, Dated, Namespace, ReadableBackend
from farm.system.threads import in_background

if TYPE_CHECKING:
    from farm.store.bucket import BucketBackend

T = TypeVar("T")
# What the store earns for an answer, and for a chunk's worth of bytes.
SECONDS_PER_ANSWER = 0.1
SECONDS_PER_CHUNK = 1.0
KEYS_PER_QUESTION = 64


class SourceFailed(FarmError):
    pass


class TimedBackend:
    """Waiting uses up its allowance, and what it delivers earns that back. With none left, it has failed."""

    def __init__(
        self, address: str, connect: Callable[[], ReadableBackend], timeout: float, setting: str
    ) -> None:
        """`setting` is the one that gives `timeout`."""
        self.address, self._setting = address, setting
        self._connect, self._timeout = connect, timeout
        self._allowance = timeout
        self.seconds_waited = self._spent_until = 0.0
        self._lock = threading.Lock()

    def check_exists(self) -> None:
        """This comes first."""
        self._allowance = self._timeout
        self._backend = self._wait(self._connect)
        self._wait(self._backend.check_exists)
        self._earn(self._timeout)

    def read(self, namespace: Namespace, keys: Sequence[str]) -> Iterator[bytes | None]:
        return self._each(self._backend.read(namespace, keys))

    @property
    def bucket(self) -> "BucketBackend":
        """The back end itself, if the source is a bucket."""
        return cast("BucketBackend", self._backend)

    def read_dated(self, namespace: Namespace, key: str) -> Dated | None:
        found = self._wait(partial(self.bucket.read_dated, namespace, key))
        self._earn_for(found.data if found else None)
        return found

    def keys_if_few(self, namespace: Namespace) -> set[str] | None:
        return self._wait(partial(self.bucket.keys_if_few, namespace))

    def read_rest(self, namespace: Namespace, key: str) -> Iterator[bytes]:
        return filter(None, self._each(self._backend.read_rest(namespace, key)))

    def has(self, namespace: Namespace, keys: Sequence[str]) -> list[bool]:
        found = []
        for start in range(0, len(keys), KEYS_PER_QUESTION):
            found += self._wait(
                partial(self._backend.has, namespace, keys[start : start + KEYS_PER_QUESTION])
            )
            self._earn(SECONDS_PER_ANSWER * (len(found) - start))
        return found

    def _each(self, answers: Iterator[bytes | None]) -> Iterator[bytes | None]:
        while one := self._wait(lambda: list(itertools.islice(answers, 1))):
            self._earn_for(one[0])
            yield one[0]

    def _earn_for(self, answer: bytes | None) -> None:
        self._earn(SECONDS_PER_ANSWER + SECONDS_PER_CHUNK * len(answer or b"") / CHUNK_BYTES)

    def _earn(self, seconds: float) -> None:
        with self._lock:
            self._allowance = min(self._timeout, self._allowance + seconds)

    def _spend(self, since: float) -> float:
        """Returns what is left. Threads that wait side by side use up the same seconds."""
        with self._lock:
            now = time.monotonic()
            seconds, self._spent_until = now - max(since, self._spent_until), now
            self._allowance -= seconds
            self.seconds_waited += seconds
            return self._allowance

    def _wait(self, call: Callable[[], T]) -> T:
        start, answer = time.monotonic(), in_background(call)
        while not answer.done():
            # No one answer may take longer than all may be behind, whatever the others earn.
            if (left := min(self._spend(start), start + self._timeout - time.monotonic())) <= 0:
                raise SourceFailed(f"It is too slow: it fell {self._timeout:g} s behind ({self._setting}).")
            concurrent.futures.wait([answer], left)
        self._spend(start)
        try:
            return answer.result()
        except FarmError as error:
            raise SourceFailed(str(error)) from error
        except Exception as error:
            raise SourceFailed(f"Its answer is invalid ({type(error).__name__}).") from error
