"""Calls that may wait for long, in threads that never hold up the end of the process."""

import contextlib
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

Item = TypeVar("Item")
Answer = TypeVar("Answer")
TIDYING_SECONDS = 3


class ThreadClosed(BaseException):
    """Ends a call whose `WorkThread` has been closed."""


class WorkThread(threading.Thread):
    """Runs slow calls in turn for a loop. It hands each outcome back to the loop through `send`."""

    def __init__(self, name: str, send: Callable[[Callable[[], None]], None]) -> None:
        super().__init__(name=name, daemon=True)
        self._send = send
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Callable[[Future[Any]], None]] | None]
        self._calls = queue.SimpleQueue()
        self._unanswered = 0
        self._is_closed, self._closing = False, threading.Lock()

    @property
    def is_idle(self) -> bool:
        return not self._unanswered

    def add(
        self, call: Callable[[], Answer], then: Callable[[Future[Answer]], object] = Future.result
    ) -> None:
        def answer(outcome: Future[Answer]) -> None:
            self._unanswered -= 1
            then(outcome)

        self._unanswered += 1
        self._calls.put((call, answer))
        if not self.ident:
            self.start()

    def close(self, patience: float = 0) -> None:
        """No further call starts. A running one gets so many seconds to end, and is then left behind."""
        with self._closing:
            self._is_closed = True
        self._calls.put(None)
        if self.ident:
            self.join(patience)

    def run(self) -> None:
        while (next_call := self._calls.get()) and not self._is_closed:
            call, answer = next_call
            self._send(partial(answer, fulfil(Future(), call)))


class UnderWay:
    """Counts the work that other threads have begun and not ended."""

    def __init__(self) -> None:
        self._count, self._changed = 0, threading.Condition()

    def __enter__(self) -> None:
        with self._changed:
            self._count += 1

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._count -= 1
            self._changed.notify_all()

    def wait_for_all(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._count)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """For a change that is made whole or not at all. Closing a `WorkThread` waits for it, or prevents it."""
    thread = threading.current_thread()
    with thread._closing if isinstance(thread, WorkThread) else contextlib.nullcontext():
        if isinstance(thread, WorkThread) and thread._is_closed:
            raise ThreadClosed
        yield


def in_background(call: Callable[[], Answer]) -> Future[Answer]:
    """Python would wait for a ThreadPoolExecutor's threads at exit, even for one that hangs."""
    future: Future[Answer] = Future()

    threading.Thread(target=fulfil, args=[future, call], daemon=True).start()
    return future


def fulfil(future: Future[Answer], call: Callable[[], Answer]) -> Future[Answer]:
    try:
        future.set_result(call())
    except BaseException as error:
        future.set_exception(error)
    return future


def in_parallel(call: Callable[[Item], Answer], items: Iterable[Item], at_once: int) -> Iterator[Answer]:
    """The answers in order. It runs no further ahead of its reader than `at_once`."""
    running: deque[Future[Answer]] = deque()
    for item in items:
        running.append(in_background(partial(call, item)))
        if len(running) == at_once:
            yield running.popleft().result()
    while running:
        yield running.popleft().result()


def briefly(tidy: Callable[[], object]) -> None:
    """For tidying up after a failure, which must neither hide that failure nor wait out an outage."""
    with contextlib.suppress(Exception):
        in_background(tidy).result(TIDYING_SECONDS)
