"""Says why steps that are on the board do not start, and what would start them."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from farm.board.messages import (
    DRAINED,
    Demand,
    Needs,
    SlotHolder,
    WorkerInfo,
    describe_needs,
    describe_workers,
)
from farm.coordinator.estimates import Estimates
from farm.coordinator.graph import Step
from farm.coordinator.placement import Placement
from farm.coordinator.posted_steps import PostedSteps
from farm.coordinator.time_split import PREPARING, Activity
from farm.journal import BuildRecord, Wait
from farm.services import Services
from farm.settings import Settings
from farm.system.text import counted, listed, size

# Workers announce their slots once a tick, so a shorter wait for room may be none at all.
SETTLING_TICKS = 1.5
MAX_NAMED = 3
# The longest steps are posted first, and they tend to be the largest.
STEPS_WEIGHED = 200


def wait_for_worker(
    services: Services,
    wanted: str,
    soc: str | None,
    workers: Sequence[WorkerInfo],
    paused: Sequence[WorkerInfo],
    gone: Sequence[str] = (),
) -> Wait:
    """The workers that are `paused` or `gone` have what is wanted."""
    causes = [
        f"{worker.name} is {'' if worker.paused == DRAINED else 'paused: '}{worker.trouble}"
        for worker in paused
    ]
    causes += [f"{name} has gone" for name in gone]
    why = f" The worker {listed(causes, MAX_NAMED)}." if causes else " No connected worker has that."
    flags = (f" --soc {soc}" if soc else "") + " --simulate" * services.simulate
    start = f"`farm worker{flags}` on a host that has what is needed"
    if drained := [worker.name for worker in paused if worker.paused == DRAINED]:
        cure = f"Run `farm resume {drained[0]}`, or start another worker."
    else:
        cure = f"Fix that, or run {start}." if paused else f"Run {start}."
    reason = f"Waiting for a worker with {wanted}.{why if workers or gone else ''}"
    return Wait(cause="worker", reason=reason, cure=cure, needs=wanted, details=describe_workers(workers))


def wait_for_redis(settings: Settings) -> Wait:
    cure = f"Start it, or check the network. The build fails after {settings.redis_grace:g} s of that."
    return Wait(cause="redis", reason="Waiting for Redis, which does not answer.", cure=cure)


class WaitReasons:
    def __init__(
        self,
        services: Services,
        build: BuildRecord,
        posted: PostedSteps,
        placement: Placement,
        estimates: Estimates,
    ) -> None:
        self._services, self._build, self._posted = services, build, posted
        self._placement, self._estimates = placement, estimates
        # The needs of the kernels whose tiling keys waited for slots at the last look.
        self._with_waiting_keys: set[Needs] = set()
        self._opened = 0.0
        self._others: dict[str, Demand] = {}
        self._since: dict[tuple[str, str, bool], float] = {}

    @property
    def wants_slots(self) -> bool:
        served = (needs for needs in self._posted.queued if self._placement.is_served(needs))
        return bool(self._with_waiting_keys) or any(not needs.is_auxiliary for needs in served)

    @property
    def activity(self) -> Activity:
        """Whatever runs on a worker counts first, and then whatever has a worker to wait for."""
        if running := self._posted.running:
            # A kernel holds no slot while all its tiling keys wait.
            if not self.wants_slots or any(step.record.slots_in_use for step in running):
                return Activity("running", self.wants_slots)
        elif not self._posted.queued or self._is_starting_own_worker:
            return PREPARING
        if self.wants_slots:
            return Activity("waiting_for_slot")
        # Only lists can be left, which need no slot.
        is_served = all(map(self._placement.is_served, self._posted.queued))
        return Activity("running" if is_served else "waiting_for_worker")

    def look(self, own: Demand, others: Iterable[Demand]) -> list[Wait]:
        """For each new list of workers. Its cost does not grow with the steps that wait."""
        self._with_waiting_keys = {
            step.needs for step in self._posted.running if step.record.has_waiting_keys
        }
        self._opened, self._others = own.opened, {one.build: one for one in others}
        waits = {(wait.cause, wait.needs, bool(wait.builds)): wait for wait in self._find()}
        now, settling = time.monotonic(), self._settling_seconds
        self._since = {key: self._since.get(key, now) for key in waits}
        lasting = [
            wait for key, wait in waits.items() if wait.lacks_worker or now - self._since[key] > settling
        ]
        return sorted(lasting, key=lambda wait: not wait.lacks_worker) + list(self._on_workers())

    @property
    def _settling_seconds(self) -> float:
        return SETTLING_TICKS * self._services.settings.tick

    @property
    def _is_starting_own_worker(self) -> bool:
        return bool(self._services.embedded) and not self._placement.ever_had_workers

    def _find(self) -> Iterator[Wait]:
        if self._is_starting_own_worker:
            return
        running = {step.needs for step in self._posted.running}
        for needs in dict.fromkeys([*self._posted.queued, *self._with_waiting_keys]):
            workers, steps = self._placement.suitable(needs), self._posted.queued.get(needs, {})
            if steps and not workers:
                yield self._for_worker(needs)
            elif steps and not self._placement.is_served(needs) and needs not in running:
                yield _for_quarantine(needs, workers)
            elif workers and not needs.is_auxiliary:
                wait = self._for_devices(needs, workers) or self._for_memory(needs, workers, steps)
                if wait := wait or self._for_slots(needs, workers):
                    yield wait

    def _for_worker(self, needs: Needs) -> Wait:
        placement = self._placement
        paused = [one for one in placement.workers if needs.met_by(one.model_copy(update={"paused": ""}))]
        wait = wait_for_worker(
            self._services,
            describe_needs(needs),
            needs.tagged("soc"),
            placement.workers,
            paused,
            placement.gone(needs),
        )
        if not self._services.settings.wait and placement.was_met(needs):
            wait.cure += f" Without --wait, the steps fail after {self._services.settings.worker_grace:g} s."
        return wait

    def _for_devices(self, needs: Needs, workers: Sequence[WorkerInfo]) -> Wait | None:
        if any(needs.devices <= w.devices - sum(one.devices for one in w.holders) for w in workers):
            return None
        holders = [(one, worker) for worker in workers for one in worker.holders if one.devices]
        names = listed([f"{one.step} on {worker.name}" for one, worker in holders], MAX_NAMED)
        return Wait(
            cause="devices",
            reason=f"Jobs wait for devices, which are held by {names}.",
            cure="Let those jobs end, or add a worker that has devices.",
            needs=describe_needs(needs),
            builds=sorted({one.build for one, _ in holders} - {self._build.id}),
        )

    def _for_memory(self, needs: Needs, workers: Sequence[WorkerInfo], steps: Iterable[Step]) -> Wait | None:
        with_slots = [worker for worker in workers if self._has_slots(needs, worker)]
        # A worker with nothing to do tries a step of any size.
        if not with_slots or not all(worker.busy for worker in with_slots):
            return None
        roomiest = max(with_slots, key=lambda worker: worker.free_memory)
        wanted = max(map(self._estimates.memory, islice(steps, STEPS_WEIGHED)), default=0)
        if wanted <= roomiest.free_memory:
            return None
        return Wait(
            cause="memory",
            reason=f"Waiting for memory. A step needs about {size(wanted)}, and {roomiest.name} has a "
            f"free slot but only {size(roomiest.free_memory)}.",
            cure="Let the running steps end, or add a worker with more memory.",
            needs=describe_needs(needs),
            builds=list(self._slots_of_others(with_slots)),
        )

    def _for_slots(self, needs: Needs, workers: Sequence[WorkerInfo]) -> Wait | None:
        """A build that has the slots to itself is not waiting, however many steps it has left."""
        wanted, held = describe_needs(needs), self._slots_of_others(workers)
        place = f" for {soc}" if (soc := needs.tagged("soc")) else ""
        if held:
            holders = listed([f"{self._name(build)} has {slots}" for build, slots in held.items()], MAX_NAMED)
            total = counted(sum(worker.slots for worker in workers), "slot")
            builds, why = list(held), f"Other builds hold {held.total():,} of {total}: {holders}."
        elif self._posted.running or time.monotonic() - self._posted.last_ran < self._settling_seconds:
            return None
        elif builds := self._builds_ahead(workers):
            # Their steps are so short that the workers have announced none of them.
            why = f"Other builds go first: {listed(list(map(self._name, builds)), MAX_NAMED)}."
        else:
            names = listed([worker.name for worker in workers], MAX_NAMED)
            reason = f"Waiting for a slot{place} on {names}, though no other build holds one."
            return Wait(cause="slot", reason=reason, cure="Read that worker's log.", needs=wanted)
        turn = (
            "A nightly comes after interactive builds"
            if self._build.priority == "nightly"
            else "It gets its share as their steps end"
        )
        has_slots = any(step.record.slots_in_use for step in self._posted.running)
        return Wait(
            cause="slot",
            reason=f"Waiting for {'more slots' if has_slots else 'a slot'}{place}. {why}",
            cure=f"{turn}. To go sooner, add a worker, or ask an owner to run `farm cancel`.",
            needs=wanted,
            builds=builds,
        )

    def _name(self, build: str) -> str:
        return f"{build} of {self._others[build].owner}" if build in self._others else build

    def _builds_ahead(self, workers: Sequence[WorkerInfo]) -> list[str]:
        own_turn = (self._build.priority == "nightly", self._opened)
        return [
            other.build
            for other in self._others.values()
            if (other.priority == "nightly", other.opened) < own_turn
            if any(work.needs.met_by(worker) for work in other.work for worker in workers)
        ]

    def _has_slots(self, needs: Needs, worker: WorkerInfo) -> bool:
        taken = sum(slots for _, slots in self._holders(worker))
        return worker.slots_for(self._build.priority) - taken >= max(1, needs.cores)

    def _holders(self, worker: WorkerInfo) -> Iterator[tuple[SlotHolder, int]]:
        """Each with those of its slots that this build may use. Interactive builds first fill their own."""
        reserved = worker.slots - worker.slots_for(self._build.priority)
        for one in worker.holders:
            other = self._others.get(one.build)
            taken = min(one.slots, reserved) if other and other.priority == "interactive" else 0
            reserved -= taken
            if one.slots > taken:
                yield one, one.slots - taken

    def _slots_of_others(self, workers: Iterable[WorkerInfo]) -> Counter[str]:
        """By build, the most first. A step that this build has joined runs for it too."""
        held: Counter[str] = Counter()
        own = {(step.name, step.record.worker, step.record.slot) for step in self._posted.running}
        for worker in workers:
            for one, slots in self._holders(worker):
                if one.build not in ("", self._build.id) and (one.step, worker.name, one.slot) not in own:
                    held[one.build] += slots
        return Counter(dict(held.most_common()))

    def _on_workers(self) -> Iterator[Wait]:
        for step, event in self._posted.held_up.items():
            reason = f"{step.name}: on {step.record.worker}, {event.text}."
            yield Wait(cause=event.held_up_for, reason=reason, cure="Let that end, or stop it.")


def _for_quarantine(needs: Needs, workers: Sequence[WorkerInfo]) -> Wait:
    wanted = describe_needs(needs)
    return Wait(
        cause="quarantine",
        reason=f"Only quarantined workers have {wanted}. Unless another joins, they get the work after "
        "their worker_grace.",
        cure=f"Fix the host and run `farm resume {workers[0].name}`, or start another worker.",
        needs=wanted,
        details=describe_workers(workers),
    )
