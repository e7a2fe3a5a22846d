"""A build's presence on the board: a thread that keeps it open, and relays what happens to it."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from farm.board.messages import Event, Shard, WorkerInfo
from farm.settings import Settings

if TYPE_CHECKING:
    from farm.board.board import Board

# A busy build's events are then read and handled several at a time, which costs far less.
GATHER_SECONDS = 0.05


@dataclass(frozen=True)
class BoardUpdate:
    session: "Session"
    events: Sequence[Event] = ()
    workers: list[WorkerInfo] | None = None
    # The board has lost tickets or events: Redis came back empty or older, or the build expired.
    forgotten: bool = False
    error: Exception | None = None


class Session:
    def __init__(
        self, board: "Board", name: str, settings: Settings, on_update: Callable[[BoardUpdate], None]
    ) -> None:
        self.board = board
        self.name = name
        self._tick = settings.tick
        self._on_update = on_update
        self._posted = 0
        self._closed = threading.Event()
        board.open(name, settings.priority, fail_fast=not settings.keep_going)
        threading.Thread(target=self._follow, name="session", daemon=True).start()

    def post(self, shards: Sequence[Shard]) -> None:
        self.board.post(self.name, shards)
        self._posted += sum(len(shard.tickets) for shard in shards)

    def close(self) -> None:
        self._closed.set()
        self.board.close(self.name)

    def _follow(self) -> None:
        position, received, next_renewal = "0", 0, 0.0
        try:
            while not self._closed.is_set():
                if time.monotonic() >= next_renewal:
                    next_renewal = time.monotonic() + self._tick
                    forgotten = not self.board.renew_build(self.name, self._posted, received)
                    self._on_update(BoardUpdate(self, workers=self.board.workers(), forgotten=forgotten))
                events, position = self.board.events(self.name, position, next_renewal - time.monotonic())
                if events:
                    received += len(events)
                    self._on_update(BoardUpdate(self, events))
                    self._closed.wait(GATHER_SECONDS)
        except Exception as error:
            self._on_update(BoardUpdate(self, error=error))
