"""What coordinators and workers tell each other through the board. All of it travels as JSON."""

import time
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer

from farm.action import (
    AUXILIARY_KINDS,
    Digest,
    File,
    Frozen,
    InnerPath,
    Result,
    StepKind,
    TilingKeyCounts,
    without_host_headers,
)
from farm.journal import Attempt, KeyOutcome, SlotUse, Text
from farm.settings import KeyMode, Priority

# Raised whenever a message or a key changes meaning. Different protocols share no work.
PROTOCOL = 3
# How much is reserved for a step or a tiling key, over the peak that its like has had.
MEMORY_MARGIN = 1.2

CacheUse = Literal[
    "use",
    "refresh",  # run, and replace what the cache has
    "off",
]
Fault = Literal[
    "source",  # a diagnostic, or a job's own failure
    "header",  # a diagnostic that the host's own headers may have caused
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
# These could be the source's or the host's. Another host decides which.
POSSIBLE_HOST_FAULTS: tuple[Fault, ...] = ("header", "unexplained", "unloadable")
# What the board has of a build.
BuildStatus = Literal[
    "working",
    "idle",  # nothing that waits, runs or is yet to be heard
    "forgotten",  # less than it had
]
# Ranks are seconds of work. These lie above any time limit: for a step that shows how long its like take, for
# one that somebody waits for, and for work that has been begun. The last is also in `lua/common.lua`.
SAMPLE_RANK = 1e8
URGENT_RANK = 1e10
FRONT = 1e12
# The board keeps at least so much of the end of each running step's log, and at most twice as much.
LOG_BYTES_KEPT = 64 << 10
# The label of a worker that has a real toolkit.
CANN_LABEL = "cann"
# The tag of a worker that isolates its steps.
ISOLATED = "isolation:on"
# Some of the reasons for which a worker is paused.
STARTING, STOPPING, DRAINED = "starting", "stopping", "drained"
# Of all that Celery keeps in Redis, since an ACL gives farm only the keys farm:*.
KEY_PREFIX = "farm:queue:"


def own_queue(worker: str) -> str:
    return f"worker:{worker}"


def build_id(session: str) -> str:
    """On the board, a build has its id and a number, which grows whenever it has to join again."""
    return session.partition("/")[0]


def release_tag(toolkit: str) -> str:
    """For jobs, which get a toolkit whatever C++ headers the host has. `lua/claim.lua` has this too."""
    return f"release:{without_host_headers(toolkit)}"


def compiler_tag(compiler: str, toolkit: str) -> str:
    return f"compiler:{compiler}@{toolkit}"


class Identity(BaseModel):
    """The part of a worker's announcement that means the same in every protocol."""

    name: str
    protocol: int


class SlotHolder(NamedTuple):
    """A step or a tiling key that has a slot. A job takes one for each of its cores."""

    slot: int
    slots: int
    # The build's id. It is empty for a compile that a worker repeats to test itself.
    build: str
    step: str
    is_key: bool = False
    devices: int = 0


class WorkerInfo(Identity):
    """What a worker announces."""

    # Tells apart the workers that want one name. Each start has another, so no copy of a disk has it.
    origin: str = ""
    # It subscribes to this for as long as it lives. Each start has another.
    channel: str = ""
    version: str = ""
    arch: str = ""
    # "soc:<name>", "toolkit:<id>", "rules:<version>", "worker:<name>", labels, and the tags above.
    tags: list[str] = []
    slots: int = 0
    interactive_slots: int = 0
    busy: int = 0
    cores: int = 0
    devices: int = 0
    memory: int = 0
    free_disk: int = 0
    sees_opens: bool = True
    holders: list[SlotHolder] = []
    # What a further step could have, beside what its running steps use or have reserved.
    free_memory: int = 0
    # Why it takes no work, if it does not.
    paused: str = ""
    drained_by: Text = ""
    # It exits when it is idle, and will not come back under its name.
    is_temporary: bool = False
    # By toolkit, why it takes only the work that has no other worker.
    quarantines: dict[str, str] = {}
    # The toolkits that it keeps only for the builds that have begun with them.
    retired: list[str] = []
    # Why it serves no toolkit of a script, and why it lacks a probe's label.
    unserved: dict[Text, Text] = {}
    failed_probes: dict[str, Text] = {}
    # Why `isolation = "auto"` has had no effect, with the cure.
    not_isolated: Text = ""

    def tagged(self, prefix: str) -> list[str]:
        return [tag.partition(":")[2] for tag in self.tags if tag.startswith(f"{prefix}:")]

    @property
    def toolkits(self) -> list[str]:
        """Those that a new build can choose."""
        return [toolkit for toolkit in self.tagged("toolkit") if toolkit not in self.retired]

    def slots_for(self, priority: str) -> int:
        return self.slots - (priority == "nightly") * self.interactive_slots

    @property
    def running(self) -> list[str]:
        return list(dict.fromkeys(holder.step for holder in self.holders))

    @property
    def trouble(self) -> str:
        """Why it takes no work, or none for some toolkits."""
        is_one = len(self.tagged("toolkit")) == 1
        texts = (
            f"quarantined{'' if is_one else f' for {one}'}: {why}" for one, why in self.quarantines.items()
        )
        by = f" by {self.drained_by}" if self.paused == DRAINED and self.drained_by else ""
        return self.paused + by or "; ".join(texts)

    @property
    def notes(self) -> list[str]:
        """What else its administrator should know."""
        notes = [f"it does not isolate steps, since {self.not_isolated}"] if self.not_isolated else []
        kept = (f"it keeps {toolkit} only for the builds that are running" for toolkit in self.retired)
        return [*notes, *(f"it {text}" for text in self.unserved_texts), *kept]

    @property
    def unserved_texts(self) -> list[str]:
        return [f"does not serve {script}: {why}" for script, why in self.unserved.items()]

    @property
    def labels(self) -> list[str]:
        return [tag for tag in self.tags if ":" not in tag]


class LostWorker(NamedTuple):
    """A worker that has gone without being told to stop, with what it last announced."""

    info: WorkerInfo
    last_seen: float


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
    # It runs whatever has come of the steps before it, even after a failure has halted the build.
    always: bool = False

    @property
    def outlasts_a_halt(self) -> bool:
        return self.always or self.is_auxiliary

    @property
    def is_auxiliary(self) -> bool:
        return self.kind in AUXILIARY_KINDS

    def tagged(self, prefix: str) -> str | None:
        return next((tag.partition(":")[2] for tag in self.tags if tag.startswith(f"{prefix}:")), None)

    @property
    def release(self) -> str:
        """Its toolkit without the hosts' headers. Empty if it needs none."""
        return without_host_headers(self.tagged("toolkit") or self.tagged("release") or "")

    def met_by(self, worker: WorkerInfo) -> bool:
        large_enough = self.cores <= worker.cores and self.devices <= worker.devices
        has_all = self.memory <= worker.memory and set(self.tags) <= set(worker.tags)
        return worker.protocol == PROTOCOL and not worker.paused and large_enough and has_all

    def is_quarantined_on(self, worker: WorkerInfo) -> bool:
        return any({f"toolkit:{one}", release_tag(one)} & set(self.tags) for one in worker.quarantines)


class Ticket(Frozen):
    """An action's place on the board. Builds that post the same id share one run."""

    id: str
    action: Digest
    name: str
    # The operator or job, for Celery's events.
    target: str = ""
    timeout: float
    cache: CacheUse
    tiling_keys: KeyMode = "farm"
    # The id of the build that has posted it.
    build: str = ""
    # The marks about it, and the time for what it makes, as `store/evictions.py` has them.
    evictions: tuple[tuple[str, float], ...] = ()
    made_at: float = 0


class Shard(BaseModel):
    tickets: list[Ticket]
    needs: Needs
    # Longer goes first.
    rank: float
    memory: int

    @property
    def member(self) -> str:
        return " ".join(ticket.id for ticket in self.tickets)


class WorkLeft(BaseModel):
    """A build's unfinished steps that have the same needs. The seconds are infinite if they are unknown."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    needs: Needs
    # The slot time of the steps that wait, and of tiling keys, since each of those has to get a slot too.
    queued: float = 0
    # By worker: when each slot that its other steps hold will be free.
    running: dict[str, list[float]] = {}


class Demand(BaseModel):
    """What a build tells the others, so that they can say whom they wait for, and for how long."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    build: str
    owner: Text
    # These three decide its turn, as in `lua/claim.lua`.
    priority: Priority
    user: Text
    opened: float
    work: list[WorkLeft] = []


class OwnWork(NamedTuple):
    """What a kernel that waits for its tiling keys could do in a slot of its own worker: a key, or go on."""

    ticket: str
    token: str
    rank: float
    memory: int
    # The id of its batch, if the board has to hand out the key.
    batch: str


class Kept(NamedTuple):
    """What the waiting kernels of one priority need to go on. No shard of that or a lower one may take it."""

    # 0 is interactive.
    priority: int
    slots: int
    memory: int


class Room(BaseModel):
    """What is free on a worker."""

    # No slot is in use. If it is also empty, no kernel waits for its keys either.
    idle: bool = True
    empty: bool = True
    slots: int = 1
    nightly_slots: int = 1
    cores: int = 0
    memory: int = 0
    kept: list[Kept] = []


class Offer(Room):
    """What a worker has free at the moment of a claim."""

    worker: str
    beside_slots: bool
    slot: int = 0
    devices: int = 0
    # What would be free if its running keys ended. None if they are not to be waited for.
    after_keys: Room | None = None
    # The slots that each build holds here.
    held: dict[str, int] = {}
    own: list[OwnWork] = []
    # If so, it takes nothing else.
    only_own: bool = False
    takes_others_keys: bool = False
    # If it is quarantined, how long it leaves work to others that may come back.
    worker_grace: float = 0


class NeedsRoom(NamedTuple):
    """The answer to a claim if the best work fits once the running keys have ended. No more should start."""

    interactive: bool


class Lease(BaseModel):
    ticket: Ticket
    attempts: list[Attempt]


class OthersBatch(BaseModel):
    """The tiling keys of one call of make, by a kernel of another worker."""

    id: str
    ticket: Ticket
    # The stored KeyBatch.
    blob: Digest


class Claim(BaseModel):
    """The tickets of a shard, or one of the offer's own works, or a key of another worker's batch."""

    token: str
    # The build whose share of the farm it counts towards.
    build: str
    needs: Needs
    memory: int
    interactive: bool
    rank: float = 0
    leases: list[Lease] = []
    # Its place in `Offer.own`.
    own: int | None = None
    batch: OthersBatch | None = None
    # A key's place in its batch, if the board has handed it out.
    index: int | None = None


class KeyReport(BaseModel):
    """How a key goes on another worker than its kernel's. If it is built, its object is in the store."""

    # Of its claim.
    token: str
    index: int
    worker: str
    slot: int
    outcome: KeyOutcome
    # The time for which it has held the slot, and how long ago that ended, if it has. Hosts' clocks differ.
    seconds: float
    age: float | None = None
    fault: Fault | None = None
    message: Text = ""
    # All that it has printed while it runs, if that has grown.
    log: str = ""


class Notice(BaseModel):
    """An entry in a worker's inbox. Each may be lost, at the cost of a little time."""

    what: Literal[
        "look",  # keys wait, and this worker had idle slots
        "wanted",  # another worker would take keys of the batch, if its files were in the store
        "reports",  # on keys of the batch
        "stop",  # the key that was claimed with the token is no longer needed
    ]
    batch: str = ""
    reports: list[KeyReport] = []
    token: str = ""


class KeyProgress(BaseModel):
    """What a running kernel has done since it last said."""

    counts: TilingKeyCounts | None
    # The uses that have ended, after so many that were sent before.
    sent: int
    ended: list[SlotUse]
    running: list[SlotUse]
    # Since the kernel started.
    seconds: float


Message = TypeVar("Message", bound=BaseModel)
# It passes through the board as text, which Lua leaves exact.
Sealed = Annotated[Message, PlainSerializer(lambda message: message.model_dump_json(), return_type=str)]


class BatchOffer(BaseModel):
    """Shows a batch to other workers. Its keys come to the board only when one has asked for its files."""

    id: str
    rank: float
    # To be reserved for each key.
    memory: int
    blob: Digest | None
    # Further keys for the board, and further workers that get none.
    indexes: list[int]
    avoid: list[str]
    # How many keys wait on the kernel's worker, which others could take.
    kept: int
    # Idle workers are woken for it.
    is_new: bool


class KernelNews(BaseModel):
    ticket: str
    token: str
    # Without one, the board drops the batch that it has.
    batch: BatchOffer | None
    # The worker and the token of each key that is no longer needed.
    stops: list[tuple[str, str]]
    progress: Sealed[KeyProgress] | None


class OthersNews(BaseModel):
    """About a batch of which this worker has taken keys."""

    ticket: str
    id: str
    notice: Sealed[Notice] | None
    # This worker gets no more of its keys.
    is_barred: bool


class KeyNews(BaseModel):
    """All that a worker tells the board about tiling keys, except by claiming."""

    worker: str
    # As in `Offer`.
    held: dict[str, int]
    kernels: list[KernelNews]
    others: list[OthersNews]


class KernelStatus(BaseModel):
    # The first of the builds that want it. An interactive one may have joined a nightly's kernel.
    build: str
    interactive: bool
    # Keys on the board.
    waiting: int


class KeyStatus(BaseModel):
    # By token, if the worker still has the lease.
    kernels: dict[str, KernelStatus]
    # The ids of other workers' batches that the board no longer has.
    ended_batches: list[str]


class Outcome(BaseModel):
    result: Result | None = None
    # The worker found the result in the cache.
    reused: bool = False
    # The build that has posted the ticket. Others may have joined it.
    build: str = ""
    fault: Fault | None = None
    message: Text = ""
    diagnostics: str = ""
    log: Digest | None = None
    # Negative for a signal.
    exit_status: int = 0
    seconds: float = 0
    memory: int = 0
    tiling_keys: TilingKeyCounts | None = None
    slot_uses: list[SlotUse] = []
    # Of a job: the programs that it left and that were killed, and what it had made if it failed.
    leftovers: list[str] = []
    partial_outputs: dict[InnerPath, File] = {}
    # The result's name in the store, if it is cached. And the name of the pack for the kernel's tiling keys.
    cached_as: str = ""
    key_pack: Digest | None = None
    # Where a result that was reused came from, as in `Hit`.
    cache_from: str = ""
    # Variables of the worker that compiles do not get, if their lack could explain the fault.
    withheld_variables: list[str] = []
    # The workers whose tiling keys could not be linked, though this worker's own could.
    refused_keys_of: list[str] = []
    # As in `WorkerInfo`, if it has run a program.
    not_isolated: Text = ""
    warnings: list[Text] = []


class Event(BaseModel):
    """An entry in a build's stream. After "halted", nothing new starts for that build.

    With "held_up", a step waits on its worker, as the text says. With no text, it goes on.
    """

    what: Literal["started", "progressed", "said", "held_up", "requeued", "finished", "halted"]
    held_up_for: Literal["cores", "devices"] = "devices"
    ticket: str = ""
    worker: str = ""
    slot: int = 0
    text: str = ""
    received: float = Field(default_factory=time.time)
    attempts: list[Attempt] = []
    outcome: Outcome | None = None
    progress: KeyProgress | None = None


class LogSoFar(NamedTuple):
    """The end of a running step's log."""

    # Tells one attempt from the next.
    token: str
    # How many bytes came before `data`.
    start: int
    data: bytes

    def as_text(self, since: int = 0) -> str:
        """What follows so many bytes of the log."""
        left_out = f"[farm: {self.start - since:,} bytes are left out here]\n" if since < self.start else ""
        return left_out + self.data[max(0, since - self.start) :].decode(errors="replace")


class Suspicion(BaseModel):
    """The action that failed on a worker and then succeeded elsewhere."""

    ticket: Ticket
    toolkit: str
    message: str


class NameHolder(BaseModel):
    """Another worker that has the name."""

    # Each of its heartbeats moves this on.
    expiry: float
    paused: str = ""
    # Otherwise it may have been killed.
    is_connected: bool = False


class HeartbeatReply(BaseModel):
    """The board's answer to a worker's heartbeat."""

    # If there is one, the heartbeat was refused.
    holder: NameHolder | None = None
    revoked: list[str] = []
    drained: bool = False
    drained_by: str = ""
    suspicions: list[Suspicion] = []
    # Its toolkits whose includes the board does not have.
    undescribed: list[str] = []
    other_protocols: list[int] = []
    # The connection that shows the worker to be alive is gone.
    unsubscribed: bool = False
    workers: int = 0


class QueueInfo(BaseModel):
    """One build's waiting work that has the same needs."""

    # Empty for the builds that wait for a worker before they can plan. They count as one step.
    build: str
    needs: Needs
    # Empty if any will do.
    arch: str
    shards: int
    # A step that several builds want counts for one of them.
    steps: int
    # The tiling keys that any suitable worker could take.
    keys: int


def describe_needs(needs: Needs) -> str:
    tags = (tag.replace("release:", "toolkit:") for tag in needs.tags)
    parts = [tag.partition("@")[0].replace(":", " ") if ":" in tag else f"label {tag}" for tag in tags]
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
    is_one = len(worker.tagged("toolkit")) == 1
    compilers = [tag.partition("@")[0] if is_one else tag for tag in worker.tagged("compiler")]
    parts = [
        f"soc {','.join(worker.tagged('soc')) or 'none'}",
        f"toolkit {','.join(worker.tagged('toolkit')) or 'none'}",
        f"compiler {','.join(compilers) or 'none'}",
        f"rules {','.join(worker.tagged('rules'))}",
        f"labels {','.join(worker.labels) or 'none'}",
        f"{worker.cores} cores, {worker.devices} devices, {worker.memory / (1 << 30):.1f} GiB",
        "" if ISOLATED in worker.tags else "not isolated",
        worker.trouble,
        *(f"it {text}" for text in worker.unserved_texts),
    ]
    return "; ".join(filter(None, parts))
