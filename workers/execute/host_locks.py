"""Cores and devices that one job holds alone, among all the workers of a host.

Each lock is a name in the abstract socket namespace, which the job inherits. So it lasts exactly as long
as any process that could be using the thing, even if the worker is killed, and leaves nothing behind.
"""

import contextlib
import errno
import itertools
import socket
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import psutil

from farm.action import digest_of
from farm.system.logging import log, redact
from farm.system.text import counted
from workers.execute.execution import Abandoned, Execution

POLL_SECONDS = 0.05
# A shorter wait is not worth telling the user.
POLLS_BEFORE_TELLING = 40
MAX_COMMAND_LENGTH = 100


class ResourceRequest(NamedTuple):
    kind: str
    among: Sequence[str]
    number: int


@contextlib.contextmanager
def holding(request: ResourceRequest, execution: Execution) -> Iterator[dict[str, int]]:
    """Waits until the request can be met, and gives the id of each thing with the descriptor of its lock."""
    # Requests on one pool take turns, or another worker's small jobs would snatch each thing as it came free.
    pool = digest_of(" ".join(sorted(request.among)).encode())[:16]
    turn = ResourceRequest(f"{request.kind}-turn", [pool], min(1, request.number))
    polls = itertools.count()

    def pause() -> None:
        if not (number := next(polls)):
            log.info("job_waiting", wants=request.kind, number=request.number, why=_holders(request))
        elif number == POLLS_BEFORE_TELLING:
            execution.say_held_up(
                f"{request.kind}s",
                f"it waits for {counted(request.number, request.kind)}: {_holders(request)}",
            )
        if execution.abort.wait(POLL_SECONDS):
            raise Abandoned

    with contextlib.ExitStack() as locks:
        with contextlib.ExitStack() as waiting:
            _wait_for(turn, waiting, pause)
            held = _wait_for(request, locks, pause)
        if next(polls) > POLLS_BEFORE_TELLING:
            execution.say_held_up(f"{request.kind}s", "")
        yield held


def _wait_for(
    request: ResourceRequest, locks: contextlib.ExitStack, pause: Callable[[], None]
) -> dict[str, int]:
    """Holds nothing while it waits, so that workers whose pools only overlap cannot block each other."""
    while True:
        with contextlib.ExitStack() as attempt:
            found = dict(itertools.islice(_free(request, attempt), request.number))
            if len(found) == request.number:
                locks.push(attempt.pop_all())
                return found
        pause()


def _free(request: ResourceRequest, locks: contextlib.ExitStack) -> Iterator[tuple[str, int]]:
    for name in request.among:
        lock = locks.enter_context(socket.socket(socket.AF_UNIX))
        try:
            lock.bind(f"\0{_lock_name(request.kind, name)}")
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            lock.close()
        else:
            yield name, lock.fileno()


def _lock_name(kind: str, name: str) -> str:
    return f"farm/{kind}/{name}"


def _holders(request: ResourceRequest) -> str:
    """A worker holds the locks of its job, and so does each of that job's processes."""
    names = {f"@{_lock_name(request.kind, name)}": name for name in request.among}
    pids: dict[str, set[int]] = {}
    for lock in psutil.net_connections("unix"):
        if name := names.get(str(lock.laddr)):
            pids.setdefault(name, set()).add(lock.pid or 0)
    held = (
        f"{request.kind} {name} is held by {' and '.join(map(_describe, sorted(pids[name])[:2]))}"
        for name in sorted(pids)
    )
    return "; ".join(held) or "another worker's job is ahead of it"


def _describe(pid: int) -> str:
    with contextlib.suppress(psutil.Error):
        if pid:
            command = redact(ascii(" ".join(psutil.Process(pid).cmdline()))[1:-1])
            return f"process {pid} ({command[:MAX_COMMAND_LENGTH]})"
    return "a process that this worker cannot see"
