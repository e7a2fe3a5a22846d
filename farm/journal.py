"""What is known of a build and its steps. Every report is a view of these records."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile
from time import time
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, PlainSerializer

from farm.action import AUXILIARY_KINDS, StepKind, TilingKeyCounts
from farm.errors import Crash, Exit, FarmError
from farm.system.files import as_text

# It may hold a path, and so bytes that JSON cannot.
Text = Annotated[str, PlainSerializer(as_text, when_used="json")]

# The table at the top of `coordinator/scheduler.py` says what each means, and who moves a step to it.
StepState = Literal[
    "waiting", "running", "built", "cached", "failed", "timed_out", "error", "skipped", "not_run"
]
UNFINISHED: tuple[StepState, ...] = ("waiting", "running")
SUCCEEDED: tuple[StepState, ...] = ("built", "cached")
# Each with the exit code that it gives its build.
UNSUCCESSFUL: dict[StepState, Exit] = {"failed": Exit.FAILED, "timed_out": Exit.FAILED, "error": Exit.FARM}
# A key is stopped if its kernel has ended, or another attempt at it was quicker.
KeyOutcome = Literal["running", "built", "failed", "timed_out", "killed", "stopped"]

BuildState = Literal["running", "built", "failed", "error", "cancelled", "abandoned"]
WaitCause = Literal["worker", "quarantine", "slot", "memory", "cores", "devices", "lock", "upload", "redis"]
Delivery = Literal["published", "unchanged", "kept_previous", "missing", "removed"]

_BUILD_STATES: dict[Exit, BuildState] = {
    Exit.OK: "built",
    Exit.FAILED: "failed",
    Exit.INTERRUPTED: "cancelled",
}
_MOST_URGENT_FIRST = (Exit.INTERRUPTED, Exit.BAD_INPUT, Exit.FAILED, Exit.FARM)

# A running build saves its record every few seconds, so one this old has lost its coordinator.
ABANDONED_AFTER_SECONDS = 60
# The fault of an attempt that was cut short through no fault of its own, as when a worker handed it back.
INTERRUPTED = "interrupted"
_KEY_NOTE = re.compile(r" \((tiling key \w+)\)")


def with_key_note(message: str, number: str) -> str:
    return f"{message} (tiling key {number})"


def without_key_note(message: str) -> str:
    return _KEY_NOTE.sub("", message)


class SlotUse(NamedTuple):
    """A time in which a kernel had a slot: for asc_opc itself, or for one attempt at a tiling key."""

    worker: str
    slot: int
    # In seconds since the kernel started.
    start: float
    end: float
    # 0 for asc_opc. Releases before 0.3 joined the keys that followed each other, and so have more than 1.
    keys: int
    # Empty once it has ended, if farm did not run a key in it.
    outcome: KeyOutcome | Literal[""] = ""
    # The tiling key.
    key: str = ""


class Attempt(BaseModel):
    """A run that did not settle its step."""

    worker: str
    fault: str
    message: Text
    seconds: float = 0
    # As in `StepRecord`. An attempt has no start if it came before this build wanted the step.
    slot: int = 0
    started: float | None = None
    slot_uses: list[SlotUse] = []
    # The end of its log, if its worker was lost.
    output: Text = ""


class StepRecord(BaseModel):
    number: int
    kind: StepKind
    name: str
    # What it belongs to: an operator's type and SOC, or a job's name and file.
    target: str
    scope: Text
    state: StepState = "waiting"
    # It prepares the tree for the others. Reports show it, and leave it out of the counts.
    is_preparation: bool = False
    # It checks what others have made. Like a list, it shows only if it fails.
    is_check: bool = False
    # The coordinator runs it, as it does a night's preparing and packaging.
    is_local: bool = False
    # Those of a kernel's tensors, if it has failed.
    dtypes: list[str] = []
    action: str | None = None
    # Why the cache did not have it. A long list is cut short, and the first step that has it keeps the rest.
    reason: Text = ""
    rest_of_reason: list[Text] = []
    # The store of `cache_from` that had it, if one did.
    cache_from: Text = ""
    worker: str = ""
    slot: int = 0
    # A job takes a slot for each of its cores.
    slots: int = 1
    # On the coordinator's clock.
    started: float | None = None
    # What its last run in an earlier build took, and whether it has now run much longer than expected.
    usual_seconds: float = 0
    overdue: bool = False
    # It has shared the run of a step that was posted earlier, by this build or another.
    has_joined: bool = False
    # It was still running when the build ended.
    stopped: bool = False
    # Its time in all the slots that it used. A cached step has the figures of the run that made its result.
    seconds: float = 0
    memory: int = 0
    # One line on why it did not succeed, and the lines of its log that bear on that.
    message: Text = ""
    diagnostics: Text = ""
    log: str | None = None
    # The pack in a bucket that has its log and its action.
    pack: str = ""
    # Where its log grows while it runs: in its ticket on the board, or for a local step in a file.
    ticket: str = ""
    log_file: Text = ""
    attempts: list[Attempt] = []
    # Of a job: the programs that it left and that were killed, and the folder with what it made if it failed.
    leftovers: list[str] = []
    partial_outputs: Text = ""
    tiling_keys: TilingKeyCounts | None = None
    # Empty if it had `slot` from start to end, and no other. Those that still run come last.
    slot_uses: list[SlotUse] = []

    if not TYPE_CHECKING:
        # Pydantic's own notes each field that is assigned, in a set that grows to 2 KB for every step.
        __setattr__ = object.__setattr__

    @property
    def is_auxiliary(self) -> bool:
        return self.is_check or self.kind in AUXILIARY_KINDS

    @property
    def noun(self) -> str:
        """What it is counted as."""
        return "other step" if self.is_local else "job" if self.kind == "job" else "kernel"

    @property
    def seconds_lost(self) -> float:
        """The slot time of its earlier attempts."""
        return sum(attempt.seconds for attempt in self.attempts)

    @property
    def slot_seconds(self) -> float:
        """What it has taken of one slot in this build, once it has ended."""
        return 0 if self.has_joined else self.seconds_lost + (0 if self.state == "cached" else self.seconds)

    @property
    def seconds_saved(self) -> float:
        """The time of a result that it did not have to make, or else of its cached tiling keys."""
        keys = self.tiling_keys.cached_seconds if self.tiling_keys else 0
        return self.seconds if self.state == "cached" else keys + self.seconds * self.has_joined

    @property
    def seconds_uncached(self) -> float:
        """What it takes in one slot with none of its tiling keys cached. Runs are compared by this."""
        keys = self.tiling_keys
        return self.seconds + (keys.cached_seconds + keys.earlier_seconds if keys else 0)

    @property
    def failed_attempts(self) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.fault != INTERRUPTED]

    @property
    def hosts(self) -> list[str]:
        """The workers that have run it to some end."""
        return list(filter(None, dict.fromkeys([*(one.worker for one in self.failed_attempts), self.worker])))

    @property
    def cause(self) -> str:
        """One mistake fails many kernels, with messages that differ in their names and tiling keys."""
        return self.without_own_name(without_key_note(self.message))

    @property
    def beyond_diagnostics(self) -> str:
        """What the message adds to them."""
        if without_key_note(self.message) not in self.diagnostics:
            return self.message
        return "".join(f"In {key} of {self.name}:" for key in _KEY_NOTE.findall(self.message))

    @property
    def slots_in_use(self) -> int:
        """Of a running step."""
        if not self.slot_uses:
            return self.slots
        return sum(1 for _ in takewhile(lambda use: use.outcome == "running", reversed(self.slot_uses)))

    @property
    def has_waiting_keys(self) -> bool:
        """Whether some of this running step's tiling keys have no slot."""
        return bool(self.tiling_keys and self.tiling_keys.left > self.slots_in_use)

    def without_own_name(self, text: str) -> str:
        """A job's name can be any word, so it stays."""
        return text.replace(self.name, "<kernel>") if self.kind == "compile" else text

    def seconds_until(self, now: float) -> float:
        return round(max(0, now - self.started), 3) if self.started is not None else 0

    def elapsed_seconds(self, now: float) -> float:
        """From the start of its last attempt to the end. With tiling keys, that is not `seconds`."""
        if self.state == "running":
            return self.seconds_until(now)
        return max((use.end for use in self.slot_uses), default=self.seconds)

    def uses_until(self, now: float) -> list[SlotUse]:
        """Those that still run reach up to that time."""
        end = self.seconds_until(now)
        return [
            use._replace(end=max(use.start, end)) if use.outcome == "running" else use
            for use in self.slot_uses
        ]

    def slot_seconds_until(self, now: float) -> float:
        if not self.slot_uses:
            return self.seconds_until(now)
        return round(sum(use.end - use.start for use in self.uses_until(now)), 3)

    def cut_off(self, at: float) -> None:
        """It has ended then, and its worker has given no figures."""
        for name, value in self._figures_at(at).items():
            setattr(self, name, value)

    def _figures_at(self, end: float) -> dict[str, Any]:
        uses = [
            use._replace(outcome="stopped" if use.key else "") if use.outcome == "running" else use
            for use in self.uses_until(end)
        ]
        return {"seconds": self.slot_seconds_until(end), "slot_uses": uses}

    def as_left_at(self, end: float) -> dict[str, Any]:
        """The fields that change if the build ends while it is unfinished."""
        if self.state != "running":
            return {"state": "not_run"}
        figures = self._figures_at(end) | {"stopped": True, "overdue": False}
        return {"state": "not_run", "message": "it was still running when the build ended", **figures}


class WorkerSlots(BaseModel):
    """The slots that a worker had for a build, and for how long it was not there to take work."""

    slots: int
    absent_seconds: float = 0


class TimeSplit(BaseModel):
    """The seconds of a build's wall time, by what it was doing. The first four add up to its length."""

    # No step waits for a worker or runs on one: the submitter prepares, plans, publishes or packages.
    preparing: float = 0
    waiting_for_worker: float = 0
    waiting_for_slot: float = 0
    running: float = 0
    # The part of `running` in which more of its steps or tiling keys were ready, and had no slot.
    short_of_slots: float = 0

    @property
    def waiting(self) -> float:
        return self.waiting_for_worker + self.waiting_for_slot


class Wait(BaseModel):
    """One thing that some of a build's work is waiting for."""

    cause: WaitCause
    # Whole sentences: what it waits for and why, and what would end the wait.
    reason: Text
    cure: Text = ""
    # What the waiting steps need of a worker, as in "soc ascend950, toolkit 9.1".
    needs: Text = ""
    # The ids of the builds that are in its way.
    builds: list[str] = []
    # Further lines, such as what each worker has.
    details: Text = ""

    @property
    def lacks_worker(self) -> bool:
        return self.cause in ("worker", "quarantine")

    @property
    def lacks_room(self) -> bool:
        """A slot is free, but something else is not."""
        return self.cause in ("memory", "cores", "devices")

    @property
    def summary(self) -> str:
        return f"{self.reason} {self.cure}".strip()

    @property
    def text(self) -> str:
        return f"{self.summary} {self.details}".strip()


class TargetRecord(BaseModel):
    name: str
    scope: Text
    delivery: Delivery


class BuildRecord(BaseModel):
    version: Literal[1] = 1
    id: str
    # "submit", "wrap", "nightly", "run" and so on, and what it was asked for.
    command: str
    title: Text
    owner: str
    priority: str
    started: float
    updated: float
    state: BuildState = "running"
    exit_code: int | None = None
    # The first of `toolkits`. Releases before 0.3 have only this.
    toolkit: str = ""
    toolkits: list[str] = []
    # The workers that could not isolate its steps, each with the cause and the cure.
    not_isolated: dict[str, Text] = {}
    simulated: bool = False
    # Where a running embedded build's Redis listens.
    socket: str | None = None
    outputs: list[Text] = []
    cache_from: list[Text] = []
    # Its store, if that is a bucket. And what did not reach it, as in "the results of Add, Mul".
    bucket: Text = ""
    not_saved: list[Text] = []
    # A nightly's folder in its archive.
    run: Text = ""
    # Kernels and jobs by state. Auxiliary steps are left out.
    counts: dict[StepState, int] = {}
    # The same for each `StepRecord.noun`. Releases before 0.3 did not keep them apart.
    noun_counts: dict[str, dict[StepState, int]] = {}
    # Those that could take some of its work, by name.
    workers: dict[str, WorkerSlots] = {}
    # Releases before 0.3 have none.
    time_split: TimeSplit | None = None
    seconds_left: float | None = None
    # The number of running steps that are overdue.
    overdue: int = 0
    # How much of the running steps is done, as far as their tiling keys tell. One step counts as 1.
    running_done: float = 0
    # All that it is waiting for now. Other steps may be running meanwhile.
    waits: list[Wait] = []
    warnings: list[Text] = []
    error: Text = ""
    cancelled_by: Text = ""
    # Such as "2 of 376 operators are configured." It is empty for a whole tree.
    extent: Text = ""
    # The operators of this build that the index drops or misfiles, each with its SOC.
    not_in_index: list[Text] = []
    has_all_steps: bool = False
    segments: int = 0

    @property
    def seconds(self) -> float:
        return self.updated - self.started

    @property
    def all_toolkits(self) -> list[str]:
        return self.toolkits or list(filter(None, [self.toolkit]))

    @property
    def current_state(self) -> BuildState:
        silent = self.state == "running" and time() - self.updated > ABANDONED_AFTER_SECONDS
        return "abandoned" if silent else self.state

    @property
    def current_waits(self) -> list[Wait]:
        return self.waits if self.current_state == "running" else []

    @property
    def current_counts(self) -> dict[StepState, int]:
        return self._as_they_are_now(self.counts)

    @property
    def counts_by_noun(self) -> dict[str, dict[StepState, int]]:
        """An earlier release's record has only "step"."""
        parts = self.noun_counts or {"step": self.counts}
        return {noun: self._as_they_are_now(counts) for noun, counts in parts.items() if counts}

    def _as_they_are_now(self, saved: Mapping[StepState, int]) -> dict[StepState, int]:
        """An abandoned build's record still has steps that wait and run."""
        if self.current_state != "abandoned":
            return dict(saved)
        counts: Counter[StepState] = Counter()
        for state, number in saved.items():
            counts["not_run" if state in UNFINISHED else state] += number
        return dict(counts)

    def end(self, code: Exit, error: FarmError | None) -> None:
        self.exit_code, self.state, self.error = int(code), _BUILD_STATES.get(code, "error"), str(error or "")
        self.updated, self.socket, self.seconds_left, self.overdue = time(), None, None, 0
        self.waits, self.running_done = [], 0
        if split := self.time_split:
            # Since its last step ended, it has only worked on the submitter's host.
            preparing = round(max(0, self.seconds - split.waiting - split.running), 3)
            self.time_split = split.model_copy(update={"preparing": preparing})


@dataclass
class Journal:
    build: BuildRecord
    steps: dict[int, StepRecord] = field(default_factory=dict)
    targets: list[TargetRecord] = field(default_factory=list)
    # What ended the build, if anything did. Only its text is stored.
    error: FarmError | None = None
    # What its command adds to the summary: titled lists of lines, and keys for the JSON.
    notes: dict[str, list[str]] = field(default_factory=dict)
    extra_json: dict[str, Any] = field(default_factory=dict)
    # It was read as an abandoned build's, and so differs from what is stored.
    is_abandoned: bool = False

    @property
    def work(self) -> list[StepRecord]:
        """The steps that reports show: kernels, jobs and preparing."""
        return [step for step in self.steps.values() if not step.is_auxiliary]

    @property
    def counted(self) -> list[StepRecord]:
        """Kernels and jobs."""
        return [step for step in self.work if not step.is_preparation]

    @property
    def preparation(self) -> StepRecord | None:
        return next((step for step in self.steps.values() if step.is_preparation), None)

    @property
    def failures(self) -> list[StepRecord]:
        return [step for step in self.steps.values() if step.state in UNSUCCESSFUL]

    @property
    def running(self) -> list[StepRecord]:
        """The longest first."""
        return sorted((s for s in self.work if s.state == "running"), key=lambda step: step.started or 0)

    @property
    def stopped(self) -> list[StepRecord]:
        """The longest first. A build that succeeds stops only what nobody wanted."""
        steps = (step for step in self.work if step.stopped and self.build.state != "built")
        return sorted(steps, key=lambda step: -step.seconds)

    def rest_of_reason(self, reason: str) -> list[str]:
        steps = (step for step in self.steps.values() if step.rest_of_reason and step.reason == reason)
        return list(dict.fromkeys(change for step in steps for change in step.rest_of_reason))

    def abandoned(self) -> "Journal":
        """Workers drop the steps of a build that is silent."""
        steps = {
            number: step.model_copy(update=step.as_left_at(self.build.updated))
            for number, step in self.steps.items()
            if step.state in UNFINISHED
        }
        return replace(self, steps=self.steps | steps, is_abandoned=True)

    def count(self) -> dict[StepState, int]:
        return dict(Counter(step.state for step in self.counted))

    def count_by_noun(self) -> dict[str, dict[StepState, int]]:
        counts: dict[str, Counter[StepState]] = {noun: Counter() for noun in ("kernel", "job", "other step")}
        for step in self.counted:
            counts[step.noun][step.state] += 1
        return {noun: dict(own) for noun, own in counts.items() if own}

    def update_counts(self) -> None:
        self.build.noun_counts = by_noun = self.count_by_noun()
        self.build.counts = dict(sum(map(Counter, by_noun.values()), Counter[StepState]()))

    def running_done(self) -> float:
        every = (step.tiling_keys for step in self.steps.values() if step.state == "running")
        return round(sum(keys.done / keys.total for keys in every if keys), 3)

    def conclude(self) -> None:
        """Gives the build its state and exit code."""
        codes = [UNSUCCESSFUL[step.state] for step in self.failures]
        if isinstance(self.error, Crash):
            # After a bug, not even a kernel's failure can be trusted.
            codes = []
        self.update_counts()
        self.build.end(exit_code([*codes, self.error.exit_code if self.error else Exit.OK]), self.error)


def exit_code(codes: Iterable[int]) -> Exit:
    """The one that a command ends with when several apply."""
    given = set(codes)
    return next((code for code in _MOST_URGENT_FIRST if code in given), Exit.OK)
