"""Lends a worker's idle slots to the real make, as the tokens of a jobserver.

make reads a token before it starts a further command, and writes it back afterwards. The two ways have a
pipe each, so that other work gets the first chance at a slot that comes back.
"""

import contextlib
import os
import secrets
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from farm.board.messages import NeedsRoom
from farm.system.process import Watch
from workers.capacity import Share
from workers.keys.attempt import Host
from workers.keys.kernel import Kernel

# Nothing tells the writer of a pipe that a byte has been read.
POLL_SECONDS = 0.02
TOKEN = b"+"
# For the two ends of the pipes. make 4.2 knows only the second name, and earlier ones only the first.
# Each ignores a name that it does not know, and would then take -j to mean "no limit".
MAKE_FLAGS = "-j --jobserver-fds={0},{1} --jobserver-auth={0},{1}"


class Jobserver:
    def __init__(self, stem: Path, kernel: Kernel, watch: Watch) -> None:
        self.pipes = stem.with_suffix(".out"), stem.with_suffix(".back")
        self.kernel, self.watch = kernel, watch
        self.has_offer = False
        # The slots that make has.
        self.lent: deque[Share] = deque()
        self.out = self.back = -1

    @classmethod
    @contextlib.contextmanager
    def opened(cls, scratch: Path, kernel: Kernel, watch: Watch) -> Iterator["Jobserver"]:
        (folder := scratch / "jobservers").mkdir(exist_ok=True)
        server = cls(folder / secrets.token_hex(8), kernel, watch)
        with _named_pipe(server.pipes[0]) as server.out, _named_pipe(server.pipes[1]) as server.back:
            yield server

    @contextlib.contextmanager
    def make_ends(self) -> Iterator[tuple[int, int]]:
        """What make inherits. Unlike the worker's own ends, they block, as an older make expects."""
        with open(self.pipes[0], "rb", buffering=0) as out, open(self.pipes[1], "wb", buffering=0) as back:
            yield out.fileno(), back.fileno()


class Jobservers:
    """The slot loop calls `collect` before it fills a slot, and `offer` when it has no more work."""

    def __init__(self, host: Host) -> None:
        self._host, self._capacity = host, host.capacity
        self._servers: deque[Jobserver] = deque()

    def __bool__(self) -> bool:
        return bool(self._servers)

    def add(self, server: Jobserver) -> None:
        self._servers.append(server)

    def remove(self, server: Jobserver) -> None:
        self._servers.remove(server)
        self._take_back(server, len(server.lent))

    def collect(self) -> bool:
        """Withdraws the offers that make has not taken. Returns whether it has given any slot back."""
        returned = 0
        for server in self._servers:
            if server.has_offer and not _read_tokens(server.out):
                kernel, host = server.kernel, self._host
                server.lent.append(share := kernel.share.for_key(kernel.share.memory))
                kernel.record.begin(share, host.name, self._capacity.take(share), host.now(), key="")
            server.has_offer = False
            if server.lent:
                self._take_back(server, count := _read_tokens(server.back))
                returned += count
        return returned > 0

    def offer(self, needs_room: NeedsRoom | None) -> None:
        """One slot to each, as far as they go. An offer holds no slot, since `collect` comes first."""
        if not self._servers:
            return
        free = self._capacity.offer()
        self._servers.rotate()
        for server in sorted(self._servers, key=lambda server: not server.kernel.share.interactive):
            share = server.kernel.share
            gives_way = needs_room and (needs_room.interactive or not share.interactive)
            if share.fits(free) and not gives_way:
                server.has_offer = bool(os.write(server.out, TOKEN))
                free.slots, free.nightly_slots = free.slots - 1, free.nightly_slots - 1
                free.memory -= share.memory

    def _take_back(self, server: Jobserver, count: int) -> None:
        for _ in range(min(count, len(server.lent))):
            server.kernel.record.end(share := server.lent.popleft(), self._host.now())
            self._capacity.release(share)
        server.watch.slots = 1 + len(server.lent)


@contextlib.contextmanager
def _named_pipe(path: Path) -> Iterator[int]:
    os.mkfifo(path, 0o600)
    descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
        path.unlink(missing_ok=True)


def _read_tokens(pipe: int) -> int:
    try:
        return len(os.read(pipe, 1 << 12))
    except BlockingIOError:
        return 0
