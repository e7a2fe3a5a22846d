"""The one loop that owns a worker's slots, and all that holds or waits for one.

Other threads ask it to make calls. It does nothing slow itself, except that it asks the board. Its clock, its
board and all that starts a program are passed in, so a test can run a whole farm in one thread.
"""

import contextlib
import math
import queue
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol, TypeVar

from farm.board.board import Board
from farm.board.messages import (
    FRONT,
    SAMPLE_RANK,
    Claim,
    KeyNews,
    NeedsRoom,
    Notice,
    Offer,
    OthersBatch,
    SlotHolder,
)
from farm.errors import FarmError
from farm.settings import Settings
from farm.system.logging import log
from farm.system.threads import fulfil
from workers.capacity import Capacity, Share
from workers.keys.attempt import Host
from workers.keys.batch import Choice
from workers.keys.jobserver import POLL_SECONDS, Jobservers
from workers.keys.others_keys import OthersKeys, OthersWork
from workers.keys.own_kernels import OwnKernels

Answer = TypeVar("Answer")
# Output-json tasks take milliseconds, so they run beside the slots and never wait for a compile.
THREADS_BESIDE_SLOTS = 2
# A kernel that waits for its keys has no slot, but it still has a thread, a process and a sandbox.
SHARDS_PER_SLOT = 4
# Nothing wakes the loop when a key becomes overdue.
LOOKS_PER_TICK = 4


class Starter(Protocol):
    def start_shard(self, claim: Claim, share: Share | None) -> None:
        """A shard that runs beside the slots has no share. `end_shard` must follow."""

    def others_work(self, batch: OthersBatch) -> OthersWork: ...


class SlotView(NamedTuple):
    """What other threads may know."""

    busy: int = 0
    # The offers that have a free slot.
    offers: tuple[Offer, ...] = ()
    holders: tuple[SlotHolder, ...] = ()
    free_memory: int = 0
    # Some key of another worker's kernel runs here, or has yet to be reported.
    has_others_keys: bool = False


@dataclass
class _Lane:
    """The work that runs in the slots, or the work that runs beside them."""

    may_have_work: bool = False
    shards: int = 0


class SlotLoop:
    def __init__(
        self,
        name: str,
        settings: Settings,
        board: Board,
        capacity: Capacity,
        starter: Starter,
        now: Callable[[], float] = time.monotonic,
    ) -> None:
        self.accepting = False
        self.view = SlotView()
        self.host = Host(name, capacity, now, settings.tick, settings.lease)
        self.kernels, self.jobservers = OwnKernels(), Jobservers(self.host)
        self._others = OthersKeys(self.host, starter.others_work)
        self._settings, self._board, self._capacity, self._starter = settings, board, capacity, starter
        self._calls: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._claiming = threading.Lock()
        self._in_slots, self._beside_slots = _Lane(), _Lane()
        self._without_build: list[tuple[Share, Future[None]]] = []
        # What the last claim has said.
        self._needs_room: NeedsRoom | None = None
        self._told_held: dict[str, int] = {}
        self._next_tick = now()
        # For other threads. The loop starts only once Celery has connected.
        self.last_turn = self.last_claim = math.inf

    # For any thread

    def send(self, call: Callable[[], object], *, wake: bool = True) -> None:
        self._calls.put(call)
        if wake:
            self.wake()

    def ask(self, call: Callable[[], Answer]) -> Answer:
        answer: Future[Answer] = Future()
        self.send(lambda: fulfil(answer, call))
        return answer.result()

    def wake(self, *, beside_slots: bool = False) -> None:
        """Makes the worker claim work until none fits. Waking it twice, or for nothing, is harmless."""
        self._calls.put(partial(setattr, self._lane(beside_slots), "may_have_work", True))

    def stop_claiming(self) -> None:
        """Returns once no claim is on its way. From then on, it takes only the work of its own kernels."""
        self.accepting = False
        with self._claiming:
            pass

    def wait_for_slot(self, share: Share) -> None:
        """For work that belongs to no build."""
        granted: Future[None] = Future()
        self.send(lambda: self._without_build.append((share, granted)))
        granted.result()

    # For the loop's own thread

    def end_shard(self, share: Share | None) -> None:
        self._lane(share is None).shards -= 1
        if share:
            self._capacity.release(share)

    def hear(self, notice: Notice) -> None:
        if notice.what == "stop":
            self._others.stop(notice.token)
        self.kernels.hear(notice)

    def run(self, on_crash: Callable[[BaseException], None]) -> None:
        self.last_claim = self.host.now()
        while True:
            try:
                while self.turn():
                    pass
                pause = POLL_SECONDS if self.jobservers else self.host.tick / LOOKS_PER_TICK
                with contextlib.suppress(queue.Empty):
                    self._calls.get(timeout=pause)()
            except Exception as error:
                # The worker ends, but it needs its loop to hand its work back.
                on_crash(error)

    def turn(self) -> bool:
        """Makes the calls that wait, and fills a slot. Returns whether it may fill another at once."""
        self.last_turn = self.host.now()
        while not self._calls.empty():
            self._calls.get()()
        if is_tick := self.host.now() >= self._next_tick:
            self._next_tick = self.host.now() + self.host.tick
        # Nothing would say so if the work that needed room were cancelled, or a notice were lost.
        is_unsure = is_tick and bool(self.kernels or self._others)
        self._in_slots.may_have_work |= self.jobservers.collect() | self.kernels.repeat_overdue() | is_unsure
        self._grant_without_build()
        # A failure is told first, or its slot could take the next key of the same batch.
        if is_tick or self._others.has_failure:
            self._tell_board(is_tick=is_tick)
        with self._claiming:
            has_started = self._claim(beside_slots=True) | self._claim(beside_slots=False)
            if is_tick or not has_started or self._others.is_busy:
                self._publish_view()
        if has_started:
            return True
        # Only now, so that other workers are not woken for keys that this one has room for.
        self._tell_board(is_tick=False)
        self._others.hurry(is_tick=is_tick)
        self.jobservers.offer(self._needs_room)
        return False

    def _lane(self, beside_slots: bool) -> _Lane:
        return self._beside_slots if beside_slots else self._in_slots

    def _claim(self, *, beside_slots: bool) -> bool:
        if not (lane := self._lane(beside_slots)).may_have_work:
            return False
        lane.may_have_work = False
        offer, choices = self._offer(beside_slots=beside_slots)
        answer = None
        if offer.slots and (offer.own or not offer.only_own):
            try:
                answer = self._board.claim(offer, str(uuid.uuid4()))
            except FarmError as error:
                log.warning("slot_gave_up", cause=str(error))
        if not beside_slots:
            self._needs_room = answer if isinstance(answer, NeedsRoom) else None
        if not isinstance(answer, Claim):
            return False
        self.last_claim = self.host.now()
        if answer.own is not None:
            kernel, _, take = choices[answer.own]
            kernel.share.build, kernel.share.interactive = answer.build, answer.interactive
            take(answer.index)
        elif answer.batch:
            self._others.start(answer)
        else:
            self._start_shard(answer, beside_slots=beside_slots)
        lane.may_have_work = True
        return True

    def _offer(self, *, beside_slots: bool) -> tuple[Offer, list[Choice]]:
        name, shards = self.host.name, self._lane(beside_slots).shards
        if beside_slots:
            free = THREADS_BESIDE_SLOTS - shards
            return Offer(worker=name, beside_slots=True, slots=free, only_own=not self.accepting), []
        offer = self._capacity.offer(name)
        choices = self.kernels.choices(offer) if offer.slots else []
        offer.own = [choice.work for choice in choices]
        offer.only_own = not self.accepting or shards >= SHARDS_PER_SLOT * self._capacity.slots
        offer.takes_others_keys = self._settings.tiling_keys == "farm"
        offer.worker_grace = self._settings.worker_grace
        return offer, choices

    def _start_shard(self, claim: Claim, *, beside_slots: bool) -> None:
        share = None if beside_slots else Share(claim.build, claim.needs, claim.memory, claim.interactive)
        if share:
            share.step = claim.leases[0].ticket.name
            share.head_start = claim.rank if SAMPLE_RANK <= claim.rank < FRONT else 0
            self._capacity.take(share)
        self._lane(beside_slots).shards += 1
        self._starter.start_shard(claim, share)

    def _grant_without_build(self) -> None:
        if not self._without_build:
            return
        room = self._capacity.offer()
        if self._without_build[0][0].fits(room) and not room.kept:
            share, granted = self._without_build.pop(0)
            self._capacity.take(share)
            granted.set_result(None)

    def _tell_board(self, *, is_tick: bool) -> None:
        kernels, others = self.kernels.news(is_tick=is_tick), self._others.news(is_tick=is_tick)
        held = self._capacity.held
        if not (kernels or others or (is_tick and (held or self._told_held))):
            return
        news = KeyNews(worker=self.host.name, held=held, kernels=list(kernels.values()), others=others)
        # The heartbeat reports a Redis that does not answer.
        with contextlib.suppress(FarmError):
            status = self._board.report_keys(news)
            self._told_held = held
            self.kernels.note_told(kernels, status.kernels)
            self._others.drop(status.ended_batches)

    def _publish_view(self) -> None:
        offers = [self._offer(beside_slots=beside_slots)[0] for beside_slots in (False, True)]
        with_room = tuple(offer for offer in offers if offer.slots)
        holders, free_memory = tuple(self._capacity.holders), max(0, offers[0].memory)
        self.view = SlotView(self._capacity.busy, with_room, holders, free_memory, self._others.is_busy)
