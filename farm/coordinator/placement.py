"""Notices when no worker can take a step, and decides how long it goes on waiting."""

import time
from collections.abc import Callable, Iterable, Iterator

from farm.board.messages import Needs, WorkerInfo, describe_needs, describe_workers
from farm.coordinator.graph import Step
from farm.errors import LOCAL_ADVICE
from farm.services import Services

# Long enough for a worker that was started together with the build to announce itself.
FIRST_WAIT_SECONDS = 4
Withdraw = Callable[[Needs, Callable[[Step], bool]], list[Step]]


class Placement:
    def __init__(self, grace: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.workers: list[WorkerInfo] = []
        self.ever_had_workers = False
        self._grace = grace
        self._clock = clock
        # By name and tags, since a worker withdraws its toolkit for as long as it probes it anew.
        self._ever_active: dict[tuple[str, ...], WorkerInfo] = {}
        self._unmet_since: dict[Needs, float] = {}
        self._suitable: dict[Needs, list[WorkerInfo]] = {}

    def observe(self, workers: list[WorkerInfo]) -> None:
        self.workers, self._suitable = workers, {}
        self.ever_had_workers |= bool(workers)
        self._ever_active |= {(worker.name, *worker.tags): worker for worker in workers if not worker.paused}
        self._unmet_since = {needs: at for needs, at in self._unmet_since.items() if not self.suitable(needs)}

    def suitable(self, needs: Needs) -> list[WorkerInfo]:
        if needs not in self._suitable:
            self._suitable[needs] = [worker for worker in self.workers if needs.met_by(worker)]
        return self._suitable[needs]

    def is_served(self, needs: Needs) -> bool:
        """A quarantined worker takes a compile only after it has waited for another to come."""
        return any(
            needs.kind != "compile" or not needs.is_quarantined_on(one) for one in self.suitable(needs)
        )

    def gone(self, needs: Needs) -> list[str]:
        """The workers that have met the needs during this build, and are no longer connected."""
        met = {worker.name for worker in self._ever_active.values() if needs.met_by(worker)}
        return sorted(met - {worker.name for worker in self.workers})

    def was_met(self, needs: Needs) -> bool:
        return any(map(needs.met_by, self._ever_active.values()))

    def is_for_a_temporary_worker(self, needs: Needs) -> bool:
        name = needs.tagged("worker")
        return any(worker.is_temporary for worker in self._ever_active.values() if worker.name == name)

    def has_waited_enough(self, needs: Needs) -> bool:
        """A worker that was here gets time to come back. One that never was gets only a moment."""
        if self.suitable(needs):
            return False
        waited = self._clock() - self._unmet_since.setdefault(needs, self._clock())
        return waited >= (self._grace if self.was_met(needs) else min(self._grace, FIRST_WAIT_SECONDS))


class Shortage:
    """Gives up the steps that have waited long enough, and says what they lack."""

    def __init__(self, services: Services, placement: Placement, withdraw: Withdraw) -> None:
        self._services, self._placement, self._take_off_board = services, placement, withdraw

    def withdraw_unplaceable(self, waiting: Iterable[Needs]) -> Iterator[tuple[Step, str]]:
        """Each step that waits no longer, with the reason."""
        placement, embedded = self._placement, self._services.embedded
        if embedded and not placement.ever_had_workers:
            embedded.check_start()
            return
        for needs in waiting:
            if placement.has_waited_enough(needs) or (embedded and not placement.was_met(needs)):
                yield from self._withdraw(needs)

    def _withdraw(self, needs: Needs) -> Iterator[tuple[Step, str]]:
        wanted, workers = describe_needs(needs), describe_workers(self._placement.workers)
        is_remote = self._services.is_remote
        may_come = is_remote and not self._placement.is_for_a_temporary_worker(needs)
        keeps_waiting = self._services.settings.wait and may_come
        fix = (
            f"Start such a worker, or pass --wait. {LOCAL_ADVICE}"
            if is_remote
            else "Use a farm that has one, or change what the step requires."
        )

        def is_lost(step: Step) -> bool:
            return step.record.state == "waiting" and (step.optional or not keeps_waiting)

        for step in self._take_off_board(needs, is_lost):
            # An earlier attempt has its own record, and that worker is not why the step ends.
            step.record.worker = ""
            yield step, f"no worker has {wanted}" + ("" if step.optional else f". {fix} {workers}")
