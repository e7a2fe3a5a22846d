"""Notices when no worker can take a step, and says what was wanted and what there is."""

import time
from collections.abc import Callable, Sequence

from farm.board.messages import PROTOCOL, Needs, WorkerInfo

# Long enough for a worker that was started together with the build to announce itself.
FIRST_WAIT_SECONDS = 4


class Placement:
    def __init__(self, grace: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.workers: list[WorkerInfo] = []
        self.ever_had_workers = False
        self._grace = grace
        self._clock = clock
        # By name and tags, since a worker withdraws its toolkit for as long as it probes it anew.
        self._ever_active: dict[tuple[str, ...], WorkerInfo] = {}
        self._unmet_since: dict[Needs, float] = {}

    def observe(self, workers: list[WorkerInfo]) -> None:
        self.workers = workers
        self.ever_had_workers |= bool(workers)
        self._ever_active |= {(worker.name, *worker.tags): worker for worker in workers if not worker.paused}
        self._unmet_since = {needs: at for needs, at in self._unmet_since.items() if not self.suitable(needs)}

    def suitable(self, needs: Needs) -> list[WorkerInfo]:
        return [worker for worker in self.workers if needs.met_by(worker)]

    def was_met(self, needs: Needs) -> bool:
        return any(map(needs.met_by, self._ever_active.values()))

    def is_hopeless(self, needs: Needs) -> bool:
        """A worker that was here gets time to come back. One that never was gets only a moment."""
        if self.suitable(needs):
            return False
        waited = self._clock() - self._unmet_since.setdefault(needs, self._clock())
        return waited >= (self._grace if self.was_met(needs) else min(self._grace, FIRST_WAIT_SECONDS))


def describe_needs(needs: Needs) -> str:
    parts = [tag.replace(":", " ") if ":" in tag else f"label {tag}" for tag in needs.tags]
    parts += [
        f"{number} {unit}" for number, unit in ((needs.cores, "cores"), (needs.devices, "devices")) if number
    ]
    if needs.memory:
        parts.append(f"{needs.memory / (1 << 30):.1f} GiB of memory")
    return ", ".join(parts) or "a free slot"


def describe_workers(workers: Sequence[WorkerInfo]) -> str:
    if not workers:
        return "No worker is connected."
    return "The workers:" + "".join(f"\n  {worker.name}: {_describe(worker)}" for worker in workers)


def _describe(worker: WorkerInfo) -> str:
    if worker.protocol != PROTOCOL:
        return worker.paused
    parts = [
        f"soc {','.join(worker.tagged('soc')) or 'none'}",
        f"toolkit {','.join(worker.tagged('toolkit')) or 'none'}",
        f"rules {','.join(worker.tagged('rules'))}",
        f"labels {','.join(worker.labels) or 'none'}",
        f"{worker.cores} cores, {worker.devices} devices, {worker.memory / (1 << 30):.1f} GiB",
        worker.paused,
    ]
    return "; ".join(filter(None, parts))
