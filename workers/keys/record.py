"""One kernel's record: each use of a slot by asc_opc or by an attempt at a tiling key, and the counts."""

from collections import Counter
from collections.abc import Hashable
from typing import Literal

from farm.action import TilingKeyCounts
from farm.board.messages import KeyProgress
from farm.journal import KeyOutcome, SlotUse
from farm.store.tiling_keys import KeyFacts


class KeyRecord:
    """It is given times of the worker's clock, and keeps them as seconds since the first use began."""

    def __init__(self) -> None:
        self.ended: list[SlotUse] = []
        self.key_memory = 0
        self._began = 0.0
        self._running: dict[Hashable, SlotUse] = {}
        # The last progress that the board has taken.
        self._told: KeyProgress | None = None
        self.repeated = 0
        self._reset_counts()

    def start_over(self) -> None:
        """All the keys so far will be compiled again."""
        self.repeated += self._cached.total() + self._built.total()
        self._reset_counts()

    def _reset_counts(self) -> None:
        self.total, self.longest_seconds, self.outside_path = 0, 0.0, ""
        # By the worker that compiled them.
        self._built: Counter[str] = Counter()
        self._cached: Counter[str] = Counter()
        self._built_seconds = self._cached_seconds = self._earlier_seconds = self.front_end_seconds = 0.0

    @property
    def counts(self) -> TilingKeyCounts | None:
        if not self.total:
            return None
        return TilingKeyCounts(
            total=self.total,
            cached=self._cached.total(),
            built=dict(self._built),
            cached_from=tuple(sorted(self._cached)),
            repeated=self.repeated,
            built_seconds=round(self._built_seconds, 3),
            cached_seconds=round(self._cached_seconds, 3),
            earlier_seconds=round(self._earlier_seconds, 3),
            front_end_seconds=round(self.front_end_seconds, 3),
            longest_seconds=round(self.longest_seconds, 3),
            outside_path=self.outside_path,
        )

    @property
    def seconds_from_scratch(self) -> float:
        """What the kernel takes in one slot, with no key cached and none repeated."""
        lent = sum(use.end - use.start for use in self.ended if use.keys and not use.key)
        return self.front_end_seconds + self._built_seconds + self._cached_seconds + lent

    def begin(self, use: Hashable, worker: str, slot: int, at: float, *, key: str | None = None) -> None:
        """`key` is None for asc_opc itself, and empty if only the real make knows it."""
        if not (self.ended or self._running):
            self._began = at
        start = self._since_began(at)
        self._running[use] = SlotUse(worker, slot, start, start, int(key is not None), "running", key or "")

    def end(self, use: Hashable, at: float, outcome: KeyOutcome | Literal[""] = "") -> None:
        running = self._running.pop(use)
        ended = running._replace(end=max(running.start, self._since_began(at)), outcome=outcome)
        self.ended.append(ended)
        if not ended.keys:
            self.front_end_seconds += ended.end - ended.start

    def count(self, facts: KeyFacts, origin: Literal["this attempt", "earlier attempt", "cache"]) -> None:
        self.key_memory = max(self.key_memory, facts.memory)
        if origin == "cache":
            self._cached[facts.worker] += 1
            self._cached_seconds += facts.seconds
        else:
            self._built[facts.worker] += 1
            self._built_seconds += facts.seconds
            self._earlier_seconds += facts.seconds if origin == "earlier attempt" else 0

    def forget_failed_key(self) -> None:
        """asc_opc has been told of the failure, so the key is not left to do."""
        self.total -= 1

    def progress(self, now: float) -> KeyProgress | None:
        """What the board has not been told, if anything."""
        told, counts, running = self._told, self.counts, list(self._running.values())
        sent = told.sent + len(told.ended) if told else 0
        if told and (sent, told.counts, told.running) == (len(self.ended), counts, running):
            return None
        return KeyProgress(
            counts=counts, sent=sent, ended=self.ended[sent:], running=running, seconds=now - self._began
        )

    def note_told(self, progress: KeyProgress) -> None:
        self._told = progress

    def _since_began(self, at: float) -> float:
        return round(max(0, at - self._began), 3)
