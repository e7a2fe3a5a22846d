"""Calls that wait for a network, in threads that never hold up the end of the process."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

Item = TypeVar("Item")
Answer = TypeVar("Answer")
TIDYING_SECONDS = 3


def in_background(call: Callable[[], Answer]) -> Future[Answer]:
    """Python would wait for a ThreadPoolExecutor's threads at exit, even for one that hangs."""
    future: Future[Answer] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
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
