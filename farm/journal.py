"""What is known of a build and its steps. Every report is a view of these records."""

from collections import Counter
from dataclasses import dataclass, field
from time import time
from typing import Annotated, Literal

from pydantic import BaseModel, PlainSerializer

from farm.action import StepKind
from farm.system.files import as_text

# It may hold a path, and so bytes that JSON cannot.
Text = Annotated[str, PlainSerializer(as_text, when_used="json")]

StepState = Literal[
    "waiting",
    "running",
    "built",
    "cached",
    "failed",  # the step's own fault: exit 1
    "timed_out",  # exit 1
    "error",  # the farm's fault: exit 3
    "skipped",  # optional, and no worker has what it requires
    "not_run",  # the build stopped first, or a step that it waits for did not succeed
]
SUCCEEDED: tuple[StepState, ...] = ("built", "cached")
UNSUCCESSFUL: tuple[StepState, ...] = ("failed", "timed_out", "error")
UNFINISHED: tuple[StepState, ...] = ("waiting", "running")

BuildState = Literal["running", "built", "failed", "error", "cancelled", "abandoned"]
Delivery = Literal["published", "unchanged", "kept_previous", "missing", "removed"]

# A running build saves its record every few seconds, so one this old has lost its coordinator.
ABANDONED_AFTER_SECONDS = 60


class Attempt(BaseModel):
    """A run that did not settle its step."""

    worker: str
    fault: str
    message: Text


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
    # Of a cached step, these are the figures of the run that made its result.
    seconds: float = 0
    memory: int = 0
    # One line on why it did not succeed, and the lines of its log that bear on that.
    message: Text = ""
    diagnostics: Text = ""
    log: str | None = None
    attempts: list[Attempt] = []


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
    # Kernels and jobs by state. Output-json steps are left out.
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


@dataclass
class Journal:
    build: BuildRecord
    steps: dict[int, StepRecord] = field(default_factory=dict)
    targets: list[TargetRecord] = field(default_factory=list)

    @property
    def work(self) -> list[StepRecord]:
        """The steps that users count: kernels and jobs."""
        return [step for step in self.steps.values() if step.kind != "output_json"]

    @property
    def failures(self) -> list[StepRecord]:
        return [step for step in self.steps.values() if step.state in UNSUCCESSFUL]

    def count(self) -> dict[StepState, int]:
        return dict(Counter(step.state for step in self.work))
