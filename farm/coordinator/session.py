"""A build's presence on the board: a thread that keeps it open, and relays what happens to it."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from farm.board.messages import BuildStatus, Demand, Event, Shard, WorkerInfo, build_id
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
    status: BuildStatus = "working"
    # The number of tickets that had been posted when the board gave that status.
    posted: int = 0
    error: Exception | None = None
    # They come with the workers, if the session `wants_others`.
    others: Sequence[Demand] = ()


class Session:
    def __init__(
        self, board: "Board", name: str, settings: Settings, on_update: Callable[[BoardUpdate], None]
    ) -> None:
        self.board = board
        self.name = name
        self._tick = settings.tick
        self._on_update = on_update
        self.posted = 0
        # The tickets that other builds had posted first.
        self.joined: set[str] = set()
        # Workers drop the build's steps one lease after this, unless it is renewed again.
        self.renewed_at = time.time()
        # The build's loop replaces these two.
        self.demand = Demand(
            build=build_id(name),
            owner=settings.owner,
            priority=settings.priority,
            user=settings.share_holder,
            opened=time.time(),
        )
        self.wants_others = True
        self._closed = threading.Event()
        board.open(name, settings.priority, fail_fast=not settings.keep_going, user=settings.share_holder)
        threading.Thread(target=self._follow, name="session", daemon=True).start()

    def post(self, shards: Sequence[Shard]) -> None:
        self.joined.update(self.board.post(self.name, shards))
        self.posted += sum(len(shard.tickets) for shard in shards)

    def close(self) -> None:
        self._closed.set()
        self.board.close(self.name)

    def _others(self) -> list[Demand]:
        demands = self.board.demands() if self.wants_others else []
        return [demand for demand in demands if demand.build != self.demand.build]

    def _follow(self) -> None:
        position, heard, next_renewal = "0", 0, 0.0
        try:
            while not self._closed.is_set():
                if time.monotonic() >= next_renewal:
                    next_renewal = time.monotonic() + self._tick
                    # Read before the call, since this process may be suspended before it sees the reply.
                    posted, asked_at = self.posted, time.time()
                    status = self.board.renew_build(self.name, posted, heard, self.demand)
                    if status != "forgotten":
                        self.renewed_at = asked_at
                    workers, others = self.board.workers(), self._others()
                    self._on_update(BoardUpdate(self, (), workers, status, posted, others=others))
                events, position = self.board.events(self.name, position, next_renewal - time.monotonic())
                if events:
                    heard += len(events)
                    self._on_update(BoardUpdate(self, events))
                    self._closed.wait(GATHER_SECONDS)
        except Exception as error:
            self._on_update(BoardUpdate(self, error=error))
