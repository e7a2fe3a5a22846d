"""A kernel that runs on this worker, as the slot loop sees it."""

from collections.abc import Callable

from farm.board.messages import Ticket
from workers.capacity import Share
from workers.keys.attempt import Host
from workers.keys.key_log import KeyLog
from workers.keys.record import KeyRecord


class Kernel:
    def __init__(
        self, host: Host, ticket: Ticket, token: str, share: Share, write: Callable[[str], None]
    ) -> None:
        """`write` adds to its log."""
        self.host, self.ticket, self.token, self.share = host, ticket, token, share
        self.record, self.log, self._write = KeyRecord(), KeyLog(write), write
        # For the board: the worker and token of each key that is no longer needed.
        self.stops: list[tuple[str, str]] = []

    def begin(self, at: float) -> None:
        """asc_opc has its slot from then on."""
        assert self.share.slot is not None
        self.record.begin(self, self.host.name, self.share.slot, at)

    def start_over(self) -> None:
        """asc_opc will run again, with a new log."""
        self.record.start_over()
        self.log = KeyLog(self._write)

    def give_up_slot(self, memory: int) -> None:
        self.end()
        self.host.capacity.give_up_slot(self.share, memory)

    def take_slot(self) -> None:
        self.host.capacity.take(self.share)
        self.begin(self.host.now())

    def end(self) -> None:
        if self.share.slot is not None:
            self.record.end(self, self.host.now())
