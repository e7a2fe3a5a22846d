"""The board alone, under simulated workers: what each transition costs the one Redis that serves them."""

import itertools
import random
from collections import Counter, defaultdict, deque

from farm.action import File, Result, digest_of
from farm.board.board import Board
from farm.board.messages import PROTOCOL, Needs, Offer, Outcome, Shard, Ticket, WorkerInfo
from farm.system.redis_client import RedisClient
from tests.bench.rig import Row, fresh_site

WORKERS, SLOTS_EACH = 50, 40
SLOTS = WORKERS * SLOTS_EACH
SHORT_QUEUE, LONG_QUEUE = 1_000, 100_000
BUILDS = 4
MEAN_COMPILE_SECONDS = 60
NEEDS = Needs(kind="compile", tags=("soc:ascend950", "toolkit:9.1.0-0123456789abcdef"))


class SimulatedFarm:
    def __init__(self, server):
        self._client = server.client
        self._board = Board(RedisClient(server.url, retry_seconds=5), lease=3600)
        self._numbers, self._chance = itertools.count(), random.Random(0)
        self._held = deque()
        self._workers = [
            WorkerInfo(name=f"w{number}", protocol=PROTOCOL, tags=list(NEEDS.tags), slots=SLOTS_EACH)
            for number in range(WORKERS)
        ]
        for build in range(BUILDS):
            self._board.open(f"b{build}", "nightly", fail_fast=False)
        self.beat()

    def cost(self, action, count):
        """Seconds of Redis's CPU for each of the `count` things that `action` does."""
        before = self._cpu()
        action()
        return (self._cpu() - before) / count

    def post(self, count):
        for build in range(BUILDS):
            self._board.post(f"b{build}", [self._shard() for _ in range(count // BUILDS)])

    def claim(self):
        shares = defaultdict(Counter)
        for worker in self._workers * SLOTS_EACH:
            offer = Offer(worker=worker.name, beside_slots=False, held=shares[worker.name])
            claim = self._board.claim(offer, f"{next(self._numbers):016x}")
            shares[worker.name][claim.build] += 1
            self._held.append((worker.name, claim.leases[0].ticket.id, claim.token))

    def finish(self):
        digest = digest_of(b"")
        outputs = {f"out/{'k' * 60}{suffix}": File(digest=digest) for suffix in (".o", ".json")}
        figures = {"worker": "w", "seconds": 1, "memory": 1, "opened_watched": True}
        outcome = Outcome(result=Result(action=digest, outputs=outputs, log=digest, **figures))
        while self._held:
            assert self._board.finish(*self._held.popleft()[1:], outcome, {})

    def beat(self):
        for worker in self._workers:
            leases = [(ticket, token) for name, ticket, token in self._held if name == worker.name]
            assert not self._board.heartbeat(worker, leases).revoked
            self._board.has_work_for(Offer(worker=worker.name, beside_slots=True))

    def _shard(self):
        digest = digest_of(str(next(self._numbers)).encode())
        ticket = Ticket(id=digest[:37], action=digest, name="k" * 60, timeout=7200, cache="use")
        return Shard(tickets=[ticket], needs=NEEDS, rank=self._chance.random() * 600, memory=0)

    def _cpu(self):
        info = self._client.info("cpu")
        return info["used_cpu_sys"] + info["used_cpu_user"]


def rows():
    with fresh_site() as site:
        farm = SimulatedFarm(site.redis())
        farm.post(SHORT_QUEUE + SLOTS)
        short = farm.cost(farm.claim, SLOTS)
        farm.finish()
        more = LONG_QUEUE - SHORT_QUEUE + SLOTS
        post = farm.cost(lambda: farm.post(more), more)
        long = farm.cost(farm.claim, SLOTS)
        renew = farm.cost(lambda: [farm.beat() for _ in range(10)], 10 * SLOTS)
        finish = farm.cost(farm.finish, SLOTS)
    saturating = 1 / (renew + (post + long + finish) / MEAN_COMPILE_SECONDS)
    return [
        Row(
            "Board, 2,000 slots: a claim with 100,000 shards waiting, over one with 1,000",
            f"{long / short:.2f} ({1e6 * long:.0f} µs over {1e6 * short:.0f} µs)",
            "does not grow (under 1.25)",
            long / short < 1.25,
        ),
        Row(
            "Slots at which the board alone would saturate one Redis, with compiles of a minute",
            f"about {round(saturating, -3):,.0f}",
        ),
    ]
