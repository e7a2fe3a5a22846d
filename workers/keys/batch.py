"""Decides what becomes of each tiling key in one call of make, by a kernel of this worker.

The kernel gives up its slot until every key has an object. The keys wait here, and compete with all other
work for this worker's slots. Once another worker asks for them, they wait on the board. All of this runs in
the slot loop, and `BatchWork` does what takes time.
"""

import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import NamedTuple, Protocol

from farm.board.messages import FRONT, MEMORY_MARGIN, BatchOffer, KeyReport, OwnWork
from farm.store.tiling_keys import KeyFacts
from farm.system.logging import log
from workers.capacity import Share
from workers.keys.attempt import KeyEnd, KeyProcess
from workers.keys.attempts_elsewhere import AttemptsElsewhere
from workers.keys.kernel import Kernel
from workers.retries import MAX_ATTEMPTS

# How many typical keys' time another worker gets, once no key waits any more.
OVERDUE_FACTOR = 1.5
# After so many keys, what they have used counts for more than the kernel's estimate.
KEYS_TO_LEARN_FROM = 8


class BatchWork(Protocol):
    """Each call returns at once. The slot loop makes the call `then` later."""

    id: str
    # The tiling keys. A key's index is its place here.
    numbers: Sequence[str]
    can_move: bool
    # As in TilingKeyCounts.
    outside_path: str

    def start(self, index: int, then: Callable[[KeyEnd], None]) -> KeyProcess: ...

    def upload(self, then: Callable[[str | None], None]) -> None:
        """Puts the files in the store, and gives their digest."""

    def fetch(self, index: int, then: Callable[[KeyFacts | None], None]) -> None:
        """Gets the object that another worker has put in the store."""

    def end(self, fetched: Set[int], error: Exception | None) -> None:
        """No key runs here any more. The kernel goes on, with the fetched objects of these keys."""


class Choice(NamedTuple):
    """Something that a batch could do in a free slot."""

    kernel: Kernel
    work: OwnWork
    # It is given the key's index, if the board has handed one out.
    take: Callable[[int | None], None]


@dataclass(eq=False)
class _Here:
    share: Share
    process: KeyProcess
    began: float


class Batch:
    def __init__(self, kernel: Kernel, work: BatchWork, cached: Mapping[int, KeyFacts], memory: int) -> None:
        """`memory` is what asc_opc holds while it waits."""
        self.id, self.is_over = work.id, False
        self._kernel, self._work, self._host, self._record = kernel, work, kernel.host, kernel.record
        self._left = set(range(len(work.numbers)))
        self._seconds: list[float] = []
        self._total_seconds, self._largest = 0.0, 0
        self._first_estimate = max(kernel.share.memory - memory, kernel.share.memory // 2)
        self._error: Exception | None = None
        # A key that is left waits in one of these three, or else has been started.
        self._waiting: deque[int] = deque()
        self._on_board: set[int] = set()
        # Only this worker may take these. Each has the least memory that it gets.
        self._own_only: dict[int, int] = {}
        self._here: dict[int, _Here] = {}
        self._elsewhere = AttemptsElsewhere(kernel, work.numbers)
        self._fetching: Counter[int] = Counter()
        self._fetched: set[int] = set()
        self._kills: Counter[int] = Counter()
        self._repeated: set[int] = set()
        self._slotless_since = self._last_wait = self._host.now()
        self._blob: str | None = None
        self._is_uploading = self._is_shown = False
        self._to_avoid: set[str] = set()

        self._record.total += len(self._left)
        self._record.outside_path = work.outside_path or self._record.outside_path
        for index, facts in cached.items():
            is_earlier = facts.build and facts.build == kernel.ticket.build
            self._record.count(facts, "earlier attempt" if is_earlier else "cache")
            kernel.log.add((self.id, index), facts.log)
            self._note_done(index, facts)
        self._waiting.extend(sorted(self._left))
        if self._left:
            kernel.give_up_slot(memory)
        else:
            self._end()

    # Slots

    def choices(self) -> Iterator[Choice]:
        if self._error:
            return
        kernel, memory = self._kernel, self._key_memory()

        def choice(memory: int, take: Callable[[int | None], None], batch: str = "") -> Choice:
            return Choice(kernel, OwnWork(kernel.ticket.id, kernel.token, self._rank(), memory, batch), take)

        if not (self._left or self._here):
            yield choice(kernel.share.memory_to_go_on, self._go_on)
        for index, least in itertools.islice(self._own_only.items(), 1):
            yield choice(max(memory, least), partial(self._take_own_only, index, max(memory, least)))
        if self._waiting or self._on_board:
            yield choice(memory, partial(self._take_next, memory), "" if self._waiting else self.id)

    def _rank(self) -> float:
        if self._here:
            return self._rank_by_work()
        # The kernel that has been longest without a slot goes first, so none is left behind larger ones.
        return FRONT + self._host.now() - self._slotless_since

    def _rank_by_work(self) -> float:
        """The seconds that the keys would take with one more slot. A shard's are those with its one slot.

        Ranked by their whole work, keys would end early, and the build would end on short kernels alone.
        """
        if self._seconds:
            each = self._total_seconds / len(self._seconds)
        else:
            so_far = (self._host.now() - attempt.began for attempt in self._here.values())
            each = max([self._record.front_end_seconds, *so_far])
        slots = len(self._here) + len(self._elsewhere) + 1
        return self._kernel.share.head_start + len(self._left) * each / slots

    def _key_memory(self) -> int:
        """A kernel's keys are alike, so what one has needed the next may need too."""
        largest = max([self._largest, *(attempt.process.peak for attempt in self._here.values())])
        least = self._first_estimate if len(self._seconds) < KEYS_TO_LEARN_FROM else 0
        return max(least, int(largest * MEMORY_MARGIN))

    def _go_on(self, _: int | None) -> None:
        self._kernel.take_slot()
        self._end()

    def _take_own_only(self, index: int, memory: int, _: int | None) -> None:
        del self._own_only[index]
        self._start(index, memory)

    def _take_next(self, memory: int, from_board: int | None) -> None:
        index = self._waiting.popleft() if from_board is None else from_board
        self._on_board.discard(index)
        self._start(index, memory)

    # Keys on this worker

    def _start(self, index: int, memory: int) -> None:
        # The board may hand out a key that an earlier attempt has finished meanwhile.
        if index not in self._left or index in self._here:
            return
        share, now = self._kernel.share.for_key(memory), self._host.now()
        slot = self._host.capacity.take(share)
        self._here[index] = _Here(share, self._work.start(index, partial(self._ended_here, index)), now)
        self._record.begin(share, self._host.name, slot, now, key=self._work.numbers[index])

    def _ended_here(self, index: int, end: KeyEnd) -> None:
        share, outcome, now = self._here.pop(index).share, end.outcome, self._host.now()
        self._host.capacity.release(share)
        self._slotless_since, self._largest = now, max(self._largest, end.facts.memory)
        is_needed = index in self._left
        self._record.end(share, end.at, "stopped" if outcome == "built" and not is_needed else outcome)
        self._kills[index] += outcome == "killed"
        is_retried = outcome == "killed" and self._kills[index] < MAX_ATTEMPTS
        is_failure = bool(end.error and is_needed and not is_retried and not self._error)
        self._kernel.log.add(share, end.facts.log, is_failure=is_failure)
        if is_needed and not end.error:
            self._record.count(end.facts, "this attempt")
            self._note_done(index, end.facts)
        elif is_needed and is_retried and not self._error:
            self._repeat(index, only_here=True, memory=2 * max(share.memory, end.facts.memory))
        elif is_failure:
            # In the key's slot, the shard can go on with its next kernel.
            self._kernel.take_slot()
        if error := end.error if is_failure else self._error:
            self.fail(error)

    def _repeat(self, index: int, *, only_here: bool, memory: int = 0) -> None:
        """A key gets one more chance elsewhere, so that its repeats come to an end."""
        self._record.repeated += 1
        if only_here or index in self._repeated:
            self._own_only[index] = memory
        else:
            self._waiting.append(index)
        self._repeated.add(index)

    def _note_done(self, index: int, facts: KeyFacts) -> None:
        self._left.remove(index)
        self._seconds.append(facts.seconds)
        self._total_seconds += facts.seconds
        self._largest = max(self._largest, facts.memory)
        self._on_board.discard(index)
        self._own_only.pop(index, None)
        if index in self._repeated and index in self._waiting:
            self._waiting.remove(index)
        if index in self._here:
            self._here[index].process.stop()
        self._elsewhere.stop_all_but(self._left)

    def fail(self, error: Exception) -> None:
        """The batch ends as soon as its running keys have stopped."""
        if not self._error:
            self._error = error
            for attempt in self._here.values():
                attempt.process.stop()
        if not (self._here or self.is_over):
            self._end()

    def _end(self) -> None:
        self.is_over = True
        self._elsewhere.stop_all_but(())
        self._record.longest_seconds += max(self._seconds, default=0)
        self._work.end(self._fetched, self._error)

    # Keys on other workers

    def share_files(self) -> None:
        if self._waiting and not (self._blob or self._is_uploading):
            self._is_uploading = True
            self._work.upload(self._uploaded)

    def _uploaded(self, blob: str | None) -> None:
        """If that has failed, the keys stay here until another worker asks again."""
        self._blob, self._is_uploading = blob, False

    def hear(self, report: KeyReport) -> None:
        if self._elsewhere.hear(report):
            self._on_board.discard(report.index)
        if report.outcome == "running":
            self._elsewhere.stop_all_but(self._left)
        elif report.outcome == "built":
            self._fetching[report.index] += 1
            self._work.fetch(report.index, partial(self._fetched_from, report))
        else:
            self._elsewhere.end(report.token, report.outcome)
            self._repeat_after(report, report.message)

    def _fetched_from(self, report: KeyReport, facts: KeyFacts | None) -> None:
        index = report.index
        self._fetching[index] -= 1
        if facts and index in self._left and not self.is_over:
            # A second worker may have replaced the reported object in the store.
            self._elsewhere.end(self._elsewhere.token_of(facts.worker, index) or report.token, "built")
            self._fetched.add(index)
            self._record.count(facts, "this attempt")
            self._kernel.log.add(report.token, facts.log)
            self._note_done(index, facts)
        else:
            self._elsewhere.end(report.token, "stopped")
            self._repeat_after(report, "its object is not in the store")

    def _repeat_after(self, report: KeyReport, cause: str) -> None:
        if not self.is_over and report.index in self._away():
            log.info("key_repeated", name=self._kernel.ticket.name, worker=report.worker, cause=cause)
            # Only this host's verdict fails the kernel, so one faulty host cannot fail others' kernels.
            self._repeat(report.index, only_here=report.fault not in ("killed", "host"))

    def _away(self) -> set[int]:
        """The keys that other workers have taken, as far as is known here."""
        return self._left.difference(
            self._waiting, self._on_board, self._own_only, self._here, +self._fetching
        )

    def repeat_overdue(self) -> bool:
        """Returns whether any key waits again."""
        now = self._host.now()
        self._elsewhere.stop_silent()
        if self._waiting or self._on_board or not self._blob:
            self._last_wait = now
        elif not self._error and (away := self._away()) and now - self._last_wait > self._allowed_seconds():
            self._to_avoid |= self._elsewhere.workers_on(away)
            for index in sorted(away):
                self._repeat(index, only_here=False)
            self._last_wait = now
            return True
        return False

    def _allowed_seconds(self) -> float:
        if self._seconds:
            return OVERDUE_FACTOR * median(self._seconds) + self._host.tick
        return float("inf") if self._here else self._host.lease

    # The board

    @property
    def _should_be_shown(self) -> bool:
        return bool(self._work.can_move and (self._waiting or self._blob) and not self._error)

    @property
    def has_news(self) -> bool:
        has_keys_for_board = bool(self._is_shown and self._blob and self._waiting)
        return has_keys_for_board or self._is_shown != self._should_be_shown

    def offer(self) -> BatchOffer | None:
        if not self._should_be_shown:
            return None
        return BatchOffer(
            id=self.id,
            rank=self._rank_by_work(),
            memory=self._key_memory(),
            blob=self._blob,
            indexes=list(self._waiting) if self._blob else [],
            avoid=sorted(self._to_avoid),
            kept=0 if self._blob else len(self._waiting),
            is_new=self.has_news,
        )

    def note_offered(self, offer: BatchOffer | None, waiting: int) -> None:
        """The board has taken the offer, and so many keys now wait there."""
        self._is_shown = offer is not None
        if offer and offer.indexes:
            self._on_board.update(offer.indexes)
            self._waiting.clear()
        if not waiting:
            # If nobody has said that it took them, they will be overdue.
            self._on_board.clear()

    def read_output(self) -> None:
        for attempt in self._here.values():
            self._kernel.log.add(attempt.share, attempt.process.output())
