"""Adds up what one kernel's tiling keys took, said and where they ran."""

import threading
import time
from collections import Counter, defaultdict

from farm.action import TilingKeyCounts
from farm.journal import SlotUse
from farm.store.tiling_keys import KeyFacts

# Keys that follow each other this closely in one slot are shown as one use of it.
MAX_GAP_SECONDS = 0.1
MAX_LOG_LENGTH = 1 << 20


class Tally:
    def __init__(self) -> None:
        self.total = self.repeated = self.key_memory = 0
        self.longest_seconds, self.outside_path = 0.0, ""
        self._started = time.monotonic()
        self._lock = threading.Lock()
        self._built: Counter[str] = Counter()
        self._cached = self._log_length = 0
        self._built_seconds = self._cached_seconds = self._front_end_seconds = 0.0
        # Each key repeats the warnings of the code that they share.
        self._logs: dict[str, None] = {}
        self._uses: dict[tuple[str, int], list[SlotUse]] = defaultdict(list)

    @property
    def log(self) -> str:
        return "".join(self._logs)

    @property
    def uses(self) -> list[SlotUse]:
        with self._lock:
            return sorted((use for uses in self._uses.values() for use in uses), key=lambda use: use.start)

    @property
    def counts(self) -> TilingKeyCounts:
        with self._lock:
            return TilingKeyCounts(
                total=self.total,
                cached=self._cached,
                built=dict(self._built),
                repeated=self.repeated,
                built_seconds=round(self._built_seconds, 3),
                cached_seconds=round(self._cached_seconds, 3),
                front_end_seconds=round(self._front_end_seconds, 3),
                longest_seconds=round(self.longest_seconds, 3),
                outside_path=self.outside_path,
            )

    def add_key(self, facts: KeyFacts, worker: str | None) -> None:
        """With no worker, it came from the cache."""
        with self._lock:
            if worker:
                self._built[worker] += 1
                self._built_seconds += facts.seconds
            else:
                self._cached += 1
                self._cached_seconds += facts.seconds
            self.key_memory = max(self.key_memory, facts.memory)
        self.add_log(facts.log)

    def add_log(self, text: str) -> None:
        with self._lock:
            if text not in self._logs and self._log_length < MAX_LOG_LENGTH:
                self._logs[text] = None
                self._log_length += len(text)

    def add_front_end(self, worker: str, slot: int, seconds: float) -> None:
        self._front_end_seconds += seconds
        self.add_use(worker, slot, seconds, keys=0)

    def add_use(self, worker: str, slot: int, seconds: float, *, keys: int = 1, age: float = 0) -> None:
        """It ended `age` seconds ago."""
        end = time.monotonic() - self._started - age
        use = SlotUse(worker, slot, round(max(0, end - seconds), 3), round(end, 3), keys)
        with self._lock:
            uses = self._uses[worker, slot]
            if uses and uses[-1].keys and keys and abs(use.start - uses[-1].end) < MAX_GAP_SECONDS:
                uses[-1] = uses[-1]._replace(end=use.end, keys=uses[-1].keys + keys)
            else:
                uses.append(use)
