"""Cores and devices that one job holds alone, among all the workers of a host.

Each lock is a name in the abstract socket namespace, which the job inherits. So it lasts exactly as long
as any process that could be using the thing, even if the worker is killed, and leaves nothing behind.
"""

import contextlib
import errno
import itertools
import socket
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from farm.action import digest_of
from farm.system.logging import log
from workers.execute.execution import Abandoned

POLL_SECONDS = 0.05


class Wish(NamedTuple):
    kind: str
    among: Sequence[str]
    number: int


@contextlib.contextmanager
def holding(wish: Wish, abort: threading.Event) -> Iterator[dict[str, int]]:
    """Waits until the wish is met, and gives the id of each thing with the descriptor of its lock."""
    # Wishes on one pool take turns, or another worker's small jobs would snatch each thing as it came free.
    pool = digest_of(" ".join(sorted(wish.among)).encode())[:16]
    turn = Wish(f"{wish.kind}-turn", [pool], min(1, wish.number))
    with contextlib.ExitStack() as locks:
        with contextlib.ExitStack() as waiting:
            _wait_for(turn, waiting, abort)
            held = _wait_for(wish, locks, abort)
        yield held


def _wait_for(wish: Wish, locks: contextlib.ExitStack, abort: threading.Event) -> dict[str, int]:
    """Holds nothing while it waits, so that workers whose pools only overlap cannot block each other."""
    for tries in itertools.count():
        with contextlib.ExitStack() as attempt:
            found = dict(itertools.islice(_free(wish, attempt), wish.number))
            if len(found) == wish.number:
                locks.push(attempt.pop_all())
                return found
        if not tries:
            log.info("job_waiting", wants=wish.kind, number=wish.number, why="held elsewhere on this host")
        if abort.wait(POLL_SECONDS):
            break
    raise Abandoned


def _free(wish: Wish, locks: contextlib.ExitStack) -> Iterator[tuple[str, int]]:
    for name in wish.among:
        lock = locks.enter_context(socket.socket(socket.AF_UNIX))
        try:
            lock.bind(f"\0farm/{wish.kind}/{name}")
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            lock.close()
        else:
            yield name, lock.fileno()
