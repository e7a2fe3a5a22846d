"""What coordinators and workers tell each other through the board. All of it travels as JSON."""

import time
from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, Field

from farm.action import AUXILIARY_KINDS, Digest, Frozen, Result, StepKind
from farm.journal import Attempt, Text

# Raised whenever a message or a key changes meaning. Different protocols share no work.
PROTOCOL = 2

CacheUse = Literal[
    "use",
    "refresh",  # run, and replace what the cache has
    "off",
]
Fault = Literal[
    "source",  # a diagnostic, or a job's own failure
    "unexplained",  # a failed compile that blames no source line
    "timeout",
    "unloadable",  # the host cannot load the tiling library
    "killed",
    "host",  # a full disk, or the like
    "store",  # the worker cannot use the store
    "missing",  # an input is not in the store
    "damaged",  # an input changed or vanished while the compile ran
    "crash",  # an exception in the worker that nobody expected
    "lost",  # its leases kept expiring
]
# The label of a worker that has a real toolkit.
CANN_LABEL = "cann"


class Identity(BaseModel):
    """The part of a worker's announcement that means the same in every protocol."""

    name: str
    protocol: int


class WorkerInfo(Identity):
    """What a worker announces."""

    # Tells a restarted worker from another one that wants the same name.
    origin: str = ""
    version: str = ""
    arch: str = ""
    # "soc:<name>", "toolkit:<id>", "rules:<version>", "worker:<name>" and labels.
    tags: list[str] = []
    # The id that farm 0.1 gives its toolkit, which users may still have in their settings.
    former_toolkit: str = ""
    slots: int = 0
    interactive_slots: int = 0
    busy: int = 0
    cores: int = 0
    devices: int = 0
    memory: int = 0
    free_disk: int = 0
    sees_opens: bool = True
    running: list[str] = []
    # Why it takes no work, if it does not.
    paused: str = ""

    def tagged(self, prefix: str) -> list[str]:
        return [tag.partition(":")[2] for tag in self.tags if tag.startswith(f"{prefix}:")]

    @property
    def labels(self) -> list[str]:
        return [tag for tag in self.tags if ":" not in tag]


class Needs(Frozen):
    """Which workers may run a step. `lua/claim.lua` applies the same rule as `met_by`."""

    kind: StepKind
    tags: tuple[str, ...] = ()
    # Cores and devices that it holds alone, and the least memory that the host must have.
    cores: int = 0
    devices: int = 0
    memory: int = 0
    # Workers that get it only if no other can.
    avoid: tuple[str, ...] = ()

    @property
    def is_auxiliary(self) -> bool:
        return self.kind in AUXILIARY_KINDS

    def tagged(self, prefix: str) -> str | None:
        return next((tag.partition(":")[2] for tag in self.tags if tag.startswith(f"{prefix}:")), None)

    def met_by(self, worker: WorkerInfo) -> bool:
        large_enough = self.cores <= worker.cores and self.devices <= worker.devices
        has_all = self.memory <= worker.memory and set(self.tags) <= set(worker.tags)
        return worker.protocol == PROTOCOL and not worker.paused and large_enough and has_all


class Ticket(Frozen):
    """An action's place on the board. Builds that post the same id share one run."""

    id: str
    action: Digest
    name: str
    # The operator or job, for Celery's events.
    target: str = ""
    timeout: float
    cache: CacheUse


class Shard(BaseModel):
    tickets: list[Ticket]
    needs: Needs
    # Longer goes first.
    rank: float
    memory: int

    @property
    def member(self) -> str:
        return " ".join(ticket.id for ticket in self.tickets)


class Offer(BaseModel):
    """What a worker has free at the moment of a claim."""

    worker: str
    beside_slots: bool
    slot: int = 0
    idle: bool = True
    slots: int = 1
    nightly_slots: int = 1
    cores: int = 0
    devices: int = 0
    memory: int = 0


class Lease(BaseModel):
    ticket: Ticket
    attempts: list[Attempt]


class Claim(BaseModel):
    token: str
    needs: Needs
    memory: int
    interactive: bool
    leases: list[Lease]


class Outcome(BaseModel):
    result: Result | None = None
    # The worker found the result in the cache.
    reused: bool = False
    fault: Fault | None = None
    message: Text = ""
    diagnostics: str = ""
    log: Digest | None = None
    seconds: float = 0
    memory: int = 0


class Event(BaseModel):
    """An entry in a build's stream. After "halted", nothing new starts for that build."""

    what: Literal["started", "requeued", "finished", "halted"]
    ticket: str = ""
    worker: str = ""
    slot: int = 0
    received: float = Field(default_factory=time.time)
    attempts: list[Attempt] = []
    outcome: Outcome | None = None


class Quarantine(BaseModel):
    """The action that failed on a worker and then succeeded elsewhere."""

    ticket: Ticket
    message: str


class HeartbeatReply(BaseModel):
    """The board's answer to a worker's heartbeat."""

    name_taken: bool = False
    revoked: list[str] = []
    drained: bool = False
    quarantine: Quarantine | None = None
    other_protocols: list[int] = []


class QueueInfo(BaseModel):
    """One build's waiting shards that have the same needs."""

    build: str
    needs: Needs
    shards: int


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
