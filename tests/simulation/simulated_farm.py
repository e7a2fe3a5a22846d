"""A farm in one thread: the real board and the real slot loops, with a made-up clock and made-up programs."""

import heapq
import itertools
from collections import Counter
from dataclasses import dataclass, field
from functools import partial

from farm.board.board import Board
from farm.board.messages import PROTOCOL, Needs, Notice, Outcome, Shard, Ticket, WorkerInfo
from farm.settings import Settings
from farm.store.tiling_keys import KeyFacts
from farm.system.redis_client import RedisClient
from workers.capacity import Capacity
from workers.execute.execution import Abandoned
from workers.execute.sandbox import Failed
from workers.keys.attempt import KeyEnd
from workers.keys.kernel import Kernel
from workers.slot_loop import SlotLoop

PREFIX = f"farm:board:{PROTOCOL}:"
TICK, STORE_SECONDS, LINK_SECONDS = 1, 0.05, 0.1
# No mix needs a tenth of this.
LONGEST_RUN = 20_000


@dataclass(eq=False)
class Step:
    """A job, or a kernel if it has batches. `seconds` and `uses` are then those of its front end."""

    seconds: float
    # The seconds of each key.
    batches: list[list[float]] = field(default_factory=list)
    cores: int = 0
    # The estimate that the board gets, and the real sizes.
    memory: int = 1
    uses: int = 0
    key_uses: int = 0
    # How often the key with each index is killed.
    kills: dict[int, int] = field(default_factory=dict)
    # Its estimated seconds, if they are not the real ones.
    rank: float | None = None
    # The indexes of the keys that are cached.
    cached: range = range(0)
    can_move: bool = True
    name: str = ""
    build: "Build" = None
    state: str = "waiting"
    # These are of the run that has finished it.
    started: float | None = None
    ended: float | None = None
    record: object = None


@dataclass(eq=False)
class Build:
    steps: list[Step]
    arrives: float = 0
    priority: str = "interactive"
    user: str = ""
    name: str = ""

    @property
    def ended(self):
        return max(step.ended for step in self.steps)


@dataclass(eq=False)
class Program:
    """What holds slots: a job, a front end, a link or a key."""

    worker: "Worker"
    step: Step
    kind: str
    start: float
    uses: int
    most_reserved: int
    end: float | None = None
    key: str = ""
    outcome: str = ""

    @property
    def width(self):
        return max(1, self.step.cores)


class Key:
    def __init__(self, worker, batch, index, then):
        self._worker, self._batch, self._index, self._then = worker, batch, index, then
        step, error = batch.step, None
        self.program = worker.start(step, "key", step.key_uses)
        self.program.key = batch.numbers[index]
        # As if it had been doubled at each kill.
        self.program.most_reserved <<= batch.kills[index]
        batch.running[index] += 1
        if worker.is_sick and worker is not batch.owner:
            error = Failed("source", "failed")
        elif batch.kills[index] < step.kills.get(index, 0):
            batch.kills[index] += 1
            error = Failed("killed", "killed")
        seconds = batch.seconds[index] * worker.slowness
        worker.farm.later(seconds / 2 if error else seconds, partial(self._end, error))

    @property
    def peak(self):
        """A sweep of the processes sees it only after a while."""
        return self.program.uses * (self._worker.farm.now > self.program.start + 0.5)

    def output(self):
        return ""

    def stop(self):
        self._worker.farm.later(0, partial(self._end, Abandoned()))

    def _end(self, error):
        program, worker, batch, index = self.program, self._worker, self._batch, self._index
        if program.end is not None:
            return
        worker.end(program)
        batch.running[index] -= 1
        facts = KeyFacts(log="", seconds=program.end - program.start, memory=program.uses, worker=worker.name)
        program.outcome = KeyEnd(facts, error).outcome
        if error:
            batch.failed_on[worker, program.outcome] += 1
            batch.went_wrong.add(index)
        else:
            batch.objects[index] = facts
            batch.arrived |= {index} if worker is batch.owner else set()
        worker.loop.send(partial(self._then, KeyEnd(facts, error, program.end)))


class Batch:
    """What the slot loop knows as BatchWork."""

    outside_path = ""

    def __init__(self, worker, step, seconds, then):
        self.owner, self.step, self.seconds, self._then = worker, step, seconds, then
        self.id, self.can_move = f"batch{len(worker.farm.batches)}", step.can_move
        self.numbers = [f"{self.id}/{index}" for index in range(len(seconds))]
        facts = KeyFacts(log="", seconds=1, memory=step.key_uses, worker="earlier")
        self.cached = {index: facts for index in step.cached if index < len(seconds)}
        self.running, self.kills, self.failed_on, self.went_wrong = Counter(), Counter(), Counter(), set()
        # The objects that exist, and the indexes of those that have reached the kernel's worker.
        self.objects, self.arrived = dict(self.cached), set(self.cached)
        self.is_open, self.were_elsewhere = True, set()
        worker.farm.batches[self.id] = self

    def start(self, index, then):
        return Key(self.owner, self, index, then)

    def upload(self, then):
        self.owner.send_later(STORE_SECONDS, partial(then, "0" * 64))

    def fetch(self, index, then):
        def arrive():
            self.arrived.add(index)
            then(self.objects[index])

        self.owner.send_later(STORE_SECONDS, arrive)

    def end(self, fetched, error):
        assert error is None and self.arrived == set(range(len(self.seconds)))
        self.is_open = False
        self._then()


class OthersBatch:
    """What the slot loop knows as OthersWork."""

    def __init__(self, worker, batch):
        self._worker, self._batch = worker, batch

    def start(self, index, ended, saved):
        def then(end):
            ended(end)
            if not end.error:
                self._worker.send_later(STORE_SECONDS, partial(saved, None))

        self._batch.were_elsewhere.add(index)
        return Key(self._worker, self._batch, index, then)

    def fault_of(self, error):
        return getattr(error, "fault", "host"), ""

    def hurry(self):
        pass

    def remove(self):
        pass


class Worker:
    def __init__(self, slots, memory=10**9, interactive_slots=0, slowness=1, dies=None, is_sick=False):
        """A sick one fails the keys of other workers."""
        self.settings = Settings(
            slots=slots, memory=memory, interactive_slots=interactive_slots, devices=["0"]
        )
        self.slots, self.memory, self.slowness, self.dies = slots, memory, slowness, dies
        self.is_sick = is_sick
        self.capacity = Capacity(self.settings)
        self.capacity.cores = slots
        self.programs, self.waiting_kernels, self.steps = [], [], set()

    def join(self, farm, name):
        self.farm, self.name = farm, name
        self.loop = SlotLoop(name, self.settings, farm.board, self.capacity, self, lambda: farm.now)
        self.loop.accepting = True
        self.beat()

    @property
    def uses(self):
        return sum(one.uses for one in [*self.programs, *self.waiting_kernels])

    def beat(self):
        self.capacity.observe(self.uses, self.memory)
        self.farm.board.heartbeat(WorkerInfo(name=self.name, protocol=PROTOCOL, cores=self.slots), [])

    def send_later(self, seconds, call):
        self.farm.later(seconds, partial(self.loop.send, call))

    def start(self, step, kind, uses):
        program = Program(self, step, kind, self.farm.now, uses, step.memory)
        self.farm.on_start(program)
        self.programs.append(program)
        self.farm.programs.append(program)
        return program

    def end(self, program):
        program.end = self.farm.now
        self.programs.remove(program)

    def others_work(self, batch):
        return OthersBatch(self, self.farm.batches[batch.id])

    def start_shard(self, claim, share):
        (lease,) = claim.leases
        step = self.farm.steps[lease.ticket.id]
        kernel = Kernel(self.loop.host, lease.ticket, claim.token, share, print)
        kernel.begin(self.farm.now)
        self._run(step, kernel, "front end" if step.batches else "job", step.seconds, step.batches)
        step.state, step.started = "running", self.farm.now
        self.steps.add(step)

    def _run(self, step, kernel, kind, seconds, batches):
        def ended():
            self.end(program)
            if batches:
                self.waiting_kernels.append(step)
                batch = Batch(self, step, batches[0], go_on)
                self.loop.send(partial(self.loop.kernels.add_batch, kernel, batch, batch.cached, step.uses))
                return
            assert self.farm.board.finish(kernel.ticket.id, kernel.token, Outcome(), {})
            step.state, step.ended, step.record = "built", self.farm.now, kernel.record
            self.steps.remove(step)
            self.loop.send(partial(self.loop.kernels.remove, kernel))
            self.loop.send(partial(self.loop.end_shard, kernel.share))

        def go_on():
            has_kept_slot = len(step.cached) >= len(batches[0])
            self._run(
                step, kernel, "link in its own slot" if has_kept_slot else "link", LINK_SECONDS, batches[1:]
            )
            self.waiting_kernels.remove(step)

        program = self.start(step, kind, step.uses)
        self.farm.later(seconds, lambda: program.end is None and ended())

    def settle(self):
        """Returns whether it has done anything."""
        redis, started = self.farm.board.client.redis, len(self.farm.programs)
        notices = redis.lpop(f"{PREFIX}inbox:{self.name}", 100) if self.farm.workers[1:] else None
        for notice in notices or ():
            self.loop.send(partial(self.loop.hear, Notice.model_validate_json(notice)))
        while self.loop.turn():
            pass
        return bool(notices) or len(self.farm.programs) > started


class SimulatedFarm:
    def __init__(self, server, workers, builds):
        server.client.flushall()
        # The board's own clock is real, so its leases end only when the simulation says.
        self.board = Board(RedisClient(server.url, retry_seconds=0), lease=3600)
        self.now, self.workers, self.builds = 0.0, list(workers), builds
        self.steps, self.batches, self.programs = {}, {}, []
        self.on_start = self.on_settled = lambda *_: None
        self._events, self._numbers = [], itertools.count()
        for number, worker in enumerate(workers):
            worker.join(self, f"w{number}")
            if worker.dies is not None:
                self.later(worker.dies, partial(self._kill, worker))
        for number, build in enumerate(builds):
            build.name = f"build{number}"
            self.later(build.arrives, partial(self._post, build))

    def later(self, seconds, call):
        heapq.heappush(self._events, (self.now + seconds, next(self._numbers), call))

    def run(self):
        self.later(0, self._tick)
        while any(step.state != "built" for build in self.builds for step in build.steps):
            self.now, _, call = heapq.heappop(self._events)
            assert self.now < LONGEST_RUN, "a build never ends"
            call()
            # A notice that a worker sends to an earlier one needs another round.
            quiet = 0
            while quiet < min(2, len(self.workers)):
                quiet = 0 if sum(worker.settle() for worker in self.workers) else quiet + 1
            self.on_settled()
        self.board.client.redis.close()
        return self

    def slots_of(self, build, at):
        running = (one for one in self.programs if one.start <= at and (one.end is None or at < one.end))
        return sum(one.width for one in running if one.step.build is build)

    def _post(self, build):
        shards = []
        for step in build.steps:
            step.name = name = f"step{len(self.steps)}"
            self.steps[name], step.build = step, build
            ticket = Ticket(id=name, action="0" * 64, name=name, timeout=1, cache="use")
            needs = Needs(kind="compile" if step.batches else "job", cores=step.cores)
            rank = step.seconds + sum(map(sum, step.batches)) if step.rank is None else step.rank
            shards.append(Shard(tickets=[ticket], needs=needs, rank=rank, memory=step.memory))
        self.board.open(build.name, build.priority, fail_fast=False, user=build.user)
        self.board.post(build.name, shards)
        for worker in self.workers:
            worker.loop.wake()

    def _tick(self):
        """What each daemon does."""
        for worker in self.workers:
            worker.capacity.observe(worker.uses, worker.memory)
            worker.settle()
            if any(
                self.board.has_work_for(offer) for offer in worker.loop.view.offers if not offer.beside_slots
            ):
                worker.loop.wake()
        self.later(TICK, self._tick)

    def _kill(self, worker):
        redis = self.board.client.redis
        self.workers.remove(worker)
        for program in worker.programs[:]:
            worker.end(program)
        for name, step in self.steps.items():
            if step in worker.steps:
                step.state = "waiting"
                redis.zadd(f"{PREFIX}leases", {name: 0})
        for batch in self.batches.values():
            batch.is_open &= batch.owner is not worker
        redis.zadd("farm:worker-expiry", {worker.name: 0})
        redis.hset(f"{PREFIX}clock", "grace", 0)
        for other in self.workers:
            other.beat()
            other.loop.wake()
