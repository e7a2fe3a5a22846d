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


class ResourceRequest(NamedTuple):
    kind: str
    among: Sequence[str]
    number: int


@contextlib.contextmanager
def holding(request: ResourceRequest, abort: threading.Event) -> Iterator[dict[str, int]]:
    """Waits until the request can be met, and gives the id of each thing with the descriptor of its lock."""
    # Requests on one pool take turns, or another worker's small jobs would snatch each thing as it came free.
    pool = digest_of(" ".join(sorted(request.among)).encode())[:16]
    turn = ResourceRequest(f"{request.kind}-turn", [pool], min(1, request.number))
    with contextlib.ExitStack() as locks:
        with contextlib.ExitStack() as waiting:
            _wait_for(turn, waiting, abort)
            held = _wait_for(request, locks, abort)
        yield held


def _wait_for(
    request: ResourceRequest, locks: contextlib.ExitStack, abort: threading.Event
) -> dict[str, int]:
    """Holds nothing while it waits, so that workers whose pools only overlap cannot block each other."""
    for tries in itertools.count():
        with contextlib.ExitStack() as attempt:
            found = dict(itertools.islice(_free(request, attempt), request.number))
            if len(found) == request.number:
                locks.push(attempt.pop_all())
                return found
        if not tries:
            log.info(
                "job_waiting", wants=request.kind, number=request.number, why="held elsewhere on this host"
            )
        if abort.wait(POLL_SECONDS):
            break
    raise Abandoned


def _free(request: ResourceRequest, locks: contextlib.ExitStack) -> Iterator[tuple[str, int]]:
    for name in request.among:
        lock = locks.enter_context(socket.socket(socket.AF_UNIX))
        try:
            lock.bind(f"\0farm/{request.kind}/{name}")
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            lock.close()
        else:
            yield name, lock.fileno()
