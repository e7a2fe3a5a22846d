"""Counts the slots that a build could use, whether or not it does."""

import time
from collections.abc import Iterable, Sequence

from farm.board.messages import Needs, WorkerInfo
from farm.journal import BuildRecord, WorkerSlots


class SlotCount:
    def __init__(self, build: BuildRecord) -> None:
        self._build = build
        self._needs: set[Needs] = set()
        self._last_look: float | None = None

    def want(self, needs: Iterable[Needs]) -> None:
        self._needs.update(one for one in needs if not one.is_auxiliary)

    def observe(self, workers: Sequence[WorkerInfo]) -> None:
        """A worker that is there at the first look counts from the start of the build."""
        known, now = self._build.workers, time.time()
        present = {
            worker.name: worker.slots_for(self._build.priority)
            for worker in workers
            if any(needs.met_by(worker) for needs in self._needs)
        }
        for name in known.keys() - present.keys():
            known[name].absent_seconds = round(known[name].absent_seconds + now - (self._last_look or now), 3)
        late = round(self._last_look - self._build.started, 3) if self._last_look else 0
        # A new dict, since another thread may be saving the record.
        self._build.workers = known | {
            name: WorkerSlots(
                slots=slots, absent_seconds=known[name].absent_seconds if name in known else late
            )
            for name, slots in present.items()
        }
        self._last_look = now
