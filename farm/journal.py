"""What is known of a build and its steps. Every report is a view of these records."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from time import time
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, PlainSerializer

from farm.action import AUXILIARY_KINDS, KeyCounts, StepKind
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

BuildState = Literal["running", "built", "failed", "error", "cancelled", "abandoned"]
Delivery = Literal["published", "unchanged", "kept_previous", "missing", "removed"]

_BUILD_STATES: dict[Exit, BuildState] = {
    Exit.OK: "built",
    Exit.FAILED: "failed",
    Exit.INTERRUPTED: "cancelled",
}
_MOST_URGENT_FIRST = (Exit.INTERRUPTED, Exit.BAD_INPUT, Exit.FAILED, Exit.FARM)

# A running build saves its record every few seconds, so one this old has lost its coordinator.
ABANDONED_AFTER_SECONDS = 60


class Attempt(BaseModel):
    """A run that did not settle its step."""

    worker: str
    fault: str
    message: Text


_KEY_NOTE = re.compile(r" \((tiling key \w+)\)")


def with_key_note(message: str, number: str) -> str:
    return f"{message} (tiling key {number})"


class SlotUse(NamedTuple):
    """A time in which a kernel had a slot, for asc_opc itself or for tiling keys in a row."""

    worker: str
    slot: int
    # In seconds since the kernel started.
    start: float
    end: float
    keys: int


class StepRecord(BaseModel):
    number: int
    kind: StepKind
    name: str
    # What it belongs to: an operator's type and SOC, or a job's name and file.
    target: str
    scope: Text
    state: StepState = "waiting"
    action: str | None = None
    # Why the cache did not have it.
    reason: str = ""
    worker: str = ""
    slot: int = 0
    # On the coordinator's clock.
    started: float | None = None
    # Its time in all the slots that it used. A cached step has the figures of the run that made its result.
    seconds: float = 0
    memory: int = 0
    # One line on why it did not succeed, and the lines of its log that bear on that.
    message: Text = ""
    diagnostics: Text = ""
    log: str | None = None
    attempts: list[Attempt] = []
    tiling_keys: KeyCounts | None = None
    # Empty if it had `slot` from start to end, and no other.
    slot_uses: list[SlotUse] = []

    @property
    def is_auxiliary(self) -> bool:
        return self.kind in AUXILIARY_KINDS

    @property
    def seconds_uncached(self) -> float:
        """What it takes in one slot with none of its tiling keys cached. Runs are compared by this."""
        return self.seconds + (self.tiling_keys.cached_seconds if self.tiling_keys else 0)

    @property
    def cause(self) -> str:
        """The message without its tiling key. One mistake fails many kernels, in different keys."""
        return _KEY_NOTE.sub("", self.message)

    @property
    def beyond_diagnostics(self) -> str:
        """What the message adds to them."""
        if self.cause not in self.diagnostics:
            return self.message
        return "".join(f"In {key} of {self.name}:" for key in _KEY_NOTE.findall(self.message))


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
    toolkit: str = ""
    simulated: bool = False
    # Where a running embedded build's Redis listens.
    socket: str | None = None
    outputs: list[Text] = []
    # Kernels and jobs by state. Auxiliary steps are left out.
    counts: dict[StepState, int] = {}
    seconds_left: float | None = None
    warnings: list[Text] = []
    error: Text = ""
    segments: int = 0

    @property
    def seconds(self) -> float:
        return self.updated - self.started

    @property
    def current_state(self) -> BuildState:
        silent = self.state == "running" and time() - self.updated > ABANDONED_AFTER_SECONDS
        return "abandoned" if silent else self.state

    def end(self, code: Exit, error: FarmError | None) -> None:
        self.exit_code, self.state, self.error = int(code), _BUILD_STATES.get(code, "error"), str(error or "")
        self.updated, self.socket, self.seconds_left = time(), None, None


@dataclass
class Journal:
    build: BuildRecord
    steps: dict[int, StepRecord] = field(default_factory=dict)
    targets: list[TargetRecord] = field(default_factory=list)
    # What ended the build, if anything did. Only its text is stored.
    error: FarmError | None = None

    @property
    def work(self) -> list[StepRecord]:
        """The steps that users count: kernels and jobs."""
        return [step for step in self.steps.values() if not step.is_auxiliary]

    @property
    def failures(self) -> list[StepRecord]:
        return [step for step in self.steps.values() if step.state in UNSUCCESSFUL]

    def count(self) -> dict[StepState, int]:
        return dict(Counter(step.state for step in self.work))

    def conclude(self) -> None:
        """Gives the build its state and exit code. A nightly does so again after adding its own steps."""
        codes = [UNSUCCESSFUL[step.state] for step in self.failures]
        if isinstance(self.error, Crash):
            # After a bug, not even a kernel's failure can be trusted.
            codes = []
        self.build.counts = self.count()
        self.build.end(exit_code([*codes, self.error.exit_code if self.error else Exit.OK]), self.error)


def exit_code(codes: Iterable[int]) -> Exit:
    """The one that a command ends with when several apply."""
    given = set(codes)
    return next((code for code in _MOST_URGENT_FIRST if code in given), Exit.OK)
