"""Gathers the evictions of all the stores that a build reads."""

import math
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from farm.action import Action
from farm.errors import FarmError
from farm.store.evictions import EVERYTHING, Evictions
from farm.store.sources import EVICTIONS_SECONDS, Source, Sources
from farm.store.store import Store
from farm.system.retrying import Unavailable


class Reading(NamedTuple):
    evictions: Evictions
    at: float

    def for_action(self, action: Action) -> tuple[tuple[tuple[str, float], ...], float]:
        """The marks that its worker has to heed, and a `made_at` that none of them voids."""
        times = self.evictions.about(action).times
        return tuple(sorted(times.items())), max([self.at, *times.values()])


class KnownEvictions:
    def __init__(self, own: Store, sources: Sources) -> None:
        self._own, self._sources = own, sources
        # Any thread may read these two. The first may void more, while the nearest store's are unreadable.
        self.reading = Reading(Evictions(), -math.inf)
        self.recorded = Evictions()
        self.has_added = False
        self._lock = threading.RLock()

    def current(self) -> Evictions:
        """The nearest store keeps those of the others, for when they cannot be reached."""
        with self._lock:
            if not 0 <= (now := time.time()) - self.reading.at < EVICTIONS_SECONDS:
                own = self._read_own()
                self.recorded = found = (own or Evictions()) | self.recorded | self._of(self._sources.all)
                if own is None:
                    found |= found.following([EVERYTHING])
                elif not own.includes(found):
                    with self._sources.tolerating("The evictions of other stores were not saved"):
                        self._own.add_evictions(found)
                self.reading = Reading(found, now)
            return self.reading.evictions

    def add(self, subjects: Iterable[str], made_at: float = 0) -> None:
        """Marks them in the nearest store. `made_at` is that of their latest entry, if that is known."""
        with self._lock:
            new = self.current().following(subjects, made_at)
            self.recorded, self.has_added = self.recorded | new, True
            self.reading = Reading(self.reading.evictions | new, self.reading.at)
            self._own.add_evictions(new)

    def on_worker(self, action: Action, given: Mapping[str, float]) -> Evictions:
        """A worker may have stores of `cache_from` that the submitter has not."""
        return Evictions(given) | self._of([one for one in self._sources.all if not one.is_own], action)

    def _read_own(self) -> Evictions | None:
        with self._sources.tolerating("The cache is not used"):
            try:
                return self._own.evictions()
            except Unavailable:
                raise
            except FarmError:
                return self._own.repaired_evictions()
        return None

    def _of(self, sources: Sequence[Source], action: Action | None = None) -> Evictions:
        found = Evictions()
        for source in sources:
            with self._sources.using(source):
                if source.open():
                    found |= source.evictions().about(action) if action else source.evictions()
        return found
