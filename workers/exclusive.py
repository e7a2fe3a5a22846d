"""Cores and devices that one job holds alone, among all the workers of a host.

Each lock is a name in the abstract socket namespace, which the job inherits. So it lasts exactly as long
as any process that could be using the thing, even if the worker is killed, and leaves nothing behind.
"""

import contextlib
import errno
import socket
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

POLL_SECONDS = 0.05


class Wish(NamedTuple):
    kind: str
    among: Sequence[str]
    number: int


class Held(NamedTuple):
    # What was taken for each wish.
    ids: list[list[str]]
    locks: list[int]


@contextlib.contextmanager
def holding(wishes: Sequence[Wish], abort: threading.Event) -> Iterator[Held | None]:
    """Waits until every wish can be met at once, holding nothing meanwhile. None if aborted."""
    while True:
        with contextlib.ExitStack() as sockets:
            taken = [_take(wish, sockets) for wish in wishes]
            if all(len(found) == wish.number for found, wish in zip(taken, wishes, strict=True)):
                yield Held([list(found) for found in taken], [fd for found in taken for fd in found.values()])
                return
        if abort.wait(POLL_SECONDS):
            yield None
            return


def _take(wish: Wish, sockets: contextlib.ExitStack) -> dict[str, int]:
    found: dict[str, int] = {}
    for name in wish.among:
        if len(found) == wish.number:
            break
        lock = sockets.enter_context(socket.socket(socket.AF_UNIX))
        try:
            lock.bind(f"\0farm/{wish.kind}/{name}")
            found[name] = lock.fileno()
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    return found
