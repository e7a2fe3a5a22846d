"""Runs seeded mixes of work on a simulated farm, and checks the rules that must always hold.

python -m tests.simulation.mixes 1 1000
"""

import random
import sys
from collections import Counter
from typing import NamedTuple

from farm.board.messages import SAMPLE_RANK
from tests.bench.rig import fresh_site
from tests.simulation.simulated_farm import STORE_SECONDS, TICK, Build, SimulatedFarm, Step, Worker
from workers.slot_loop import SHARDS_PER_SLOT

LONGEST_KEY, SLOWEST_WORKER = 4, 3
MEMORY = 1000


def mix(seed):
    """Half of the mixes are plain: they have no wide job, and enough memory."""
    chance = random.Random(seed)
    is_plain = chance.random() < 0.5
    workers = [
        Worker(
            slots := chance.choice([1, 2, 4, 8]),
            memory=MEMORY * (1000 if is_plain else 1),
            interactive_slots=chance.choice([0, 0, 1]) if slots > 1 else 0,
            slowness=chance.choice([1, 1, 1, SLOWEST_WORKER]),
            is_sick=chance.random() < 0.1,
            dies=chance.uniform(0, 30) if number and chance.random() < 0.3 else None,
        )
        for number in range(chance.randint(1, 3))
    ]

    def job():
        cores = 0 if is_plain else chance.choice([0, 0, min(2, workers[0].slots), workers[0].slots])
        uses = chance.choice([10, 10, 300, 900])
        return Step(chance.uniform(0.2, 8), cores=cores, memory=uses, uses=uses)

    def kernel():
        typical, counts = (
            chance.uniform(0.2, LONGEST_KEY / 2),
            chance.choices([1, 2, 5, 30], k=chance.randint(1, 2)),
        )
        batches = [[typical * chance.uniform(0.5, 2) for _ in range(count)] for count in counts]
        uses, key_uses = chance.choice([10, 100]), chance.choice([10, 100, 400])
        kills = {index: chance.randint(1, 2) for index in range(30) if chance.random() < 0.05}
        memory = int((uses + key_uses) * chance.uniform(1.2, 1.9))
        rank, cached = chance.choice([None, 0, SAMPLE_RANK]), range(chance.choice([0, 0, 0, 3]))
        return Step(
            chance.uniform(0.1, 2),
            batches,
            0,
            memory,
            uses,
            key_uses,
            kills,
            rank,
            cached,
            chance.random() < 0.9,
        )

    builds = [
        Build(
            [chance.choice([job, kernel, kernel])() for _ in range(chance.randint(1, 8))],
            arrives=chance.choice([0, chance.uniform(0, 20)]),
            priority=chance.choice(["interactive", "nightly"]),
        )
        for _ in range(chance.randint(1, 3))
    ]
    return workers, builds, is_plain


class Waiting(NamedTuple):
    """Work that a worker could be given."""

    kind: str
    step: Step
    fits: bool


class Rules:
    """It judges by the made-up programs alone."""

    def __init__(self, farm, is_plain):
        self._farm, self._is_plain = farm, is_plain
        self._idle_since = {}
        farm.on_start, farm.on_settled = self._check_share, self._check_workers

    def check_records(self):
        for step in (step for step in self._farm.steps.values() if step.batches):
            counts, uses = step.record.counts, [use for use in step.record.ended if use.key]
            assert (counts.total, counts.left) == (sum(map(len, step.batches)), 0)
            assert Counter(use.worker for use in uses if use.outcome == "built") == counts.built
            ran = [
                one
                for one in self._farm.programs
                if one.step is step and one.key and one.start >= step.started
            ]
            truths = {(one.key, one.worker.name, round(one.start - step.started, 3)): one for one in ran}
            builds = Counter(one.key for one in ran if one.outcome == "built")
            assert len(uses) == len(ran)
            for use in uses:
                (truth,) = [
                    one
                    for place, one in truths.items()
                    if place[:2] == (use.key, use.worker) and abs(place[2] - use.start) < 0.002
                ]
                # A key whose worker has died may have no outcome, and is noticed a little later.
                late = 0.002 if truth.worker in self._farm.workers else 2 * TICK
                # A second object of a key may be fetched before its worker has reported it.
                if use.outcome == "built" and builds[use.key] > 1:
                    late += 2 * STORE_SECONDS
                assert -0.002 <= step.started + use.end - (truth.end or self._farm.now) <= late
                assert use.outcome == truth.outcome or (
                    use.outcome == "stopped" and truth.outcome in ("", "built")
                )

    def _check_workers(self):
        for worker in self._farm.workers:
            self._check_caps(worker)
            self._check_idling(worker)

    def _check_caps(self, worker):
        assert sum(program.width for program in worker.programs) <= worker.slots
        assert worker.uses <= worker.memory
        # A wide job has to run somewhere.
        assert self._free_slots(worker, "nightly") >= 0 or any(one.width > 1 for one in worker.programs)

    def _check_idling(self, worker):
        waiting = self._waiting_for(worker)
        fitting, all_fit = {one.kind for one in waiting if one.fits}, all(one.fits for one in waiting)
        # A worker that was keeping room, or short of memory, learns of a change at its next heartbeat.
        patience = 0 if self._is_plain else TICK
        limits = dict.fromkeys(["step", "own", "link"], patience) | {"others": 2 * TICK + 2 * STORE_SECONDS}
        limits = {kind: limit for kind, limit in limits.items() if all_fit and kind in fitting}
        # While larger work waits, running keys may end without successors. But no longer than that takes.
        if "own" in fitting:
            limits["own, beside larger work"] = LONGEST_KEY * SLOWEST_WORKER + TICK
        before, now = self._idle_since.get(worker, {}), self._farm.now
        self._idle_since[worker] = {kind: before.get(kind, now) for kind in limits}
        for kind, since in self._idle_since[worker].items():
            assert limits[kind] and now - since <= limits[kind], f"{worker.name} idles at {now}, but: {kind}"

    def _check_share(self, program):
        """Nothing starts while work fits that has a higher priority, or a build with a smaller share."""
        if not self._is_plain or program.kind == "link in its own slot":
            return
        build, held = program.step.build, Counter()
        for worker in self._farm.workers:
            held.update(one.step.build for one in worker.programs)
        for other in self._waiting_for(program.worker):
            rival = other.step.build
            if other.fits and other.kind != "others" and rival is not build:
                assert (rival.priority, build.priority) != ("interactive", "nightly")
                assert rival.priority != build.priority or held[build] <= held[rival]

    def _free_slots(self, worker, priority):
        free = worker.slots - sum(program.width for program in worker.programs)
        nightly = sum(one.width for one in worker.programs if one.step.build.priority == "nightly")
        kept = worker.settings.interactive_slots
        return free if priority == "interactive" else min(free, worker.slots - kept - nightly)

    def _waiting_for(self, worker):
        reserved = [one.most_reserved for one in worker.programs] + [
            one.uses for one in worker.waiting_kernels
        ]
        memory = worker.memory - sum(reserved)
        takes_more = len(worker.steps) < SHARDS_PER_SLOT * worker.slots
        # A step leaves what a kernel that waits will need.
        frees_a_slot = any(
            one.kind == "key" and one.step.build.priority == "nightly" for one in worker.programs
        )
        frees_a_slot |= any(one.kind == "key" for one in worker.programs) and all(
            one.build.priority == "interactive" for one in worker.waiting_kernels
        )
        kept = bool(worker.waiting_kernels) and not frees_a_slot
        kept_memory = max((one.memory - one.uses for one in worker.waiting_kernels), default=0)

        def waiting(kind, step, slots, reserved):
            has_room = slots <= self._free_slots(worker, step.build.priority) and reserved <= memory
            return Waiting(kind, step, has_room and (kind == "own" or takes_more))

        steps = [step for step in self._farm.steps.values() if step.state == "waiting"]
        found = [
            waiting("step", s, max(1, s.cores) + kept, s.memory + kept_memory)
            for s in steps
            if s.cores <= worker.slots
        ]
        for batch in self._farm.batches.values():
            if not batch.is_open:
                continue
            is_own, left = batch.owner is worker, set(range(len(batch.seconds))) - batch.objects.keys()
            unstarted = left - (+batch.running).keys()
            # A worker on which a key has failed gets no more. A key that is repeated may stay at home.
            if not is_own and (batch.failed_on[worker, "failed"] or not batch.can_move):
                continue
            if unstarted and (is_own or unstarted - batch.went_wrong - batch.were_elsewhere):
                most = batch.step.memory << max((batch.kills[index] for index in unstarted), default=0)
                found.append(waiting("own" if is_own else "others", batch.step, 1, most))
            elif is_own and len(batch.arrived) == len(batch.seconds) and not +batch.running:
                found.append(waiting("link", batch.step, 1, batch.step.memory))
        return found


def check(server, seed):
    workers, builds, is_plain = mix(seed)
    rules = Rules(farm := SimulatedFarm(server, workers, builds), is_plain)
    farm.run()
    rules.check_records()
    return farm


if __name__ == "__main__":
    with fresh_site() as site:
        redis, programs = site.redis(), Counter()
        for seed in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
            try:
                programs.update(program.kind for program in check(redis, seed).programs)
            except AssertionError as error:
                raise AssertionError(f"seed {seed}") from error
        print("All rules held, for", dict(programs))
