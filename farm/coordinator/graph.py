"""Targets and their steps, which a producer hands to a build, and which steps are ready to start."""

import math
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from farm.action import SANDBOX, Action, File, Result
from farm.board.messages import CacheUse, Needs
from farm.coordinator.recorder import Recorder, Role
from farm.journal import SUCCEEDED, UNFINISHED, Delivery, StepRecord, StepState, TargetRecord
from farm.settings import KeyMode

# Writes a target's files. It runs in the build's publishing thread, so it must not look at steps.
Publishing = Callable[[], Delivery | None]


class LocalOutcome(NamedTuple):
    state: StepState = "built"
    message: str = ""
    diagnostics: str = ""
    # For the steps that wait for it. The files must be in the build's snapshot.
    outputs: Mapping[str, File] = {}
    # The digest of its log in the store.
    log: str | None = None


@dataclass(eq=False, slots=True)
class Step:
    name: str
    needs: Needs
    # Called once every step in `after` has its result. An InputError from it fails this step alone.
    action: Callable[[], Action]
    timeout: float
    # Steps of this target or of one added before it.
    after: Sequence["Step"] = ()
    cache: CacheUse = "use"
    tiling_keys: KeyMode = "farm"
    # Reported as skipped, not as an error, if no worker meets its needs.
    optional: bool = False
    # Steps of one target with the same value, other than None, are claimed together.
    shard: Hashable = None
    # Somebody is waiting for this very step.
    urgent: bool = False
    # What the coordinator does in place of an action.
    work: Callable[[], LocalOutcome] | None = None
    log_file: str = ""
    role: Role = "work"
    # Asked only if it fails.
    dtypes: Callable[[], list[str]] = list

    # The build fills these in.
    result: Result | None = field(default=None, init=False)
    # What the steps after it get: those of its result, or what it had made when it failed. None until then.
    outputs: Mapping[str, File] | None = field(default=None, init=False)
    has_succeeded: bool = field(default=False, init=False)
    followers: list["Step"] = field(default_factory=list, init=False)
    # The targets that must be settled before its `work` runs. None until the producer has named them.
    after_targets: Sequence["Target"] | None = field(default=None, init=False)
    exit_status: int = field(default=0, init=False)
    # Its tiling keys are probably cached, since nothing that they read has changed since it last ran.
    keys_are_cached: bool = field(default=False, init=False)
    # When it joined a queue or started, or its tiling keys last moved on.
    progressed_at: float = field(default=0, init=False)
    # How many attempts the board has told of, for its present ticket.
    attempts_heard: int = field(default=0, init=False)
    record: StepRecord = field(init=False)
    target: "Target" = field(init=False)

    @property
    def is_added(self) -> bool:
        """It has no record and no target until the build's own thread has taken it."""
        return hasattr(self, "record")


class Target:
    """Steps whose results are delivered together or not at all: an operator, or a job.

    The methods are called in the build's own thread.
    """

    def __init__(self, name: str, scope: str, steps: Sequence[Step]) -> None:
        self.name = name
        self.scope = scope
        # History stays under this one if a producer narrows the scope that reports show.
        self.history_scope = scope
        self.steps = steps
        # The build sets these. A target is opened again if one of its steps has to be redone.
        self.is_settled = False
        self.record: TargetRecord | None = None

    def is_ready(self) -> bool:
        """Delivery, and giving up, wait while this is false."""
        return True

    def check_result(self, result: Result) -> str | None:
        """Why a step has failed although it ran to the end, if it has."""
        return None

    def excuse(self, step: Step) -> str | None:
        """Why a step that has failed should only count as not run, if it should."""
        return None

    def deliver(self) -> Publishing | None:
        """Every step has a result. After a MissingBlob, it is called again once they are rebuilt."""
        return None

    def give_up(self) -> Publishing | None:
        """Every step has ended, and some have no result."""
        return None

    def localise(self, text: str) -> str:
        """A message or a log, with its sandbox paths put in the user's terms."""
        return text.replace(f"{SANDBOX}/", "").replace(SANDBOX, ".")

    def name_input(self, path: str) -> str:
        """What the user calls a file of the sandbox."""
        return path


class Graph:
    def __init__(self, recorder: Recorder, take_off_board: Callable[[set[Step]], list[Step]]) -> None:
        """`take_off_board` returns those of the steps that were on it."""
        self._recorder, self._take_off_board = recorder, take_off_board
        self._ready: list[Step] = []
        # Each with the time at which it is ready.
        self._paused: dict[Step, float] = {}
        self._blockers: dict[Step, set[Step]] = {}
        self._blocked_by: dict[Step, list[Step]] = defaultdict(list)
        # The targets that are yet to be settled, with their number of unfinished steps.
        self._open: Counter[Target] = Counter()
        # Each with the time at which it may be delivered.
        self._complete: dict[Target, float] = {}
        self._delivering: set[Target] = set()
        # The coordinator's own steps that have yet to start.
        self._local: list[Step] = []

    @property
    def open_targets(self) -> list[Target]:
        return list(self._open)

    @property
    def is_empty(self) -> bool:
        return not self._open

    @property
    def has_ready(self) -> bool:
        return bool(self._ready)

    def add(self, target: Target) -> None:
        self._count(target, len(target.steps))
        for step in target.steps:
            step.target = target
            step.record = self._recorder.register(
                step.needs.kind, step.name, target.name, target.scope, step.role
            )
            step.record.slots, step.record.is_local = step.needs.cores or 1, step.work is not None
            for before in step.after:
                before.followers.append(step)
            (self._local if step.work else self._ready).append(step)

    def start_after(self, step: Step, targets: Sequence[Target]) -> None:
        step.after_targets = targets
        for before in (before for target in targets for before in target.steps):
            before.followers.append(step)

    def take_local(self, but: Container[Step]) -> Step | None:
        """The first of the coordinator's own steps whose `after_targets` are settled."""
        for step in self._local:
            after = step.after_targets
            if after is not None and step not in but and all(one.is_settled for one in after):
                self._local.remove(step)
                return step
        return None

    def take_ready(self, most: int = sys.maxsize) -> list[Step]:
        """The steps whose predecessors have all succeeded. The others are set aside until they do."""
        candidates, self._ready = self._ready[:most], self._ready[most:]
        for step in [step for step, due in self._paused.items() if due <= time.monotonic()]:
            del self._paused[step]
            candidates.append(step)
        return [step for step in candidates if step.record.state in UNFINISHED and self._is_unblocked(step)]

    def complete_targets(self) -> list[Target]:
        now = time.monotonic()
        due = (
            target for target, at in self._complete.items() if at <= now and target not in self._delivering
        )
        return [target for target in due if target.is_ready()]

    def begin_delivery(self, target: Target) -> None:
        self._delivering.add(target)
        self._complete[target] = math.inf

    def end_delivery(self, target: Target) -> bool:
        """False if one of its steps was started again meanwhile, so that it needs another delivery."""
        self._delivering.remove(target)
        return self._complete.get(target) == math.inf

    def pause(self, target: Target, seconds: float) -> None:
        self._complete[target] = time.monotonic() + seconds

    def settle(self, target: Target) -> None:
        del self._open[target]
        target.is_settled = True
        self._complete.pop(target, None)

    def finish(
        self, step: Step, state: StepState, result: Result | None = None, outputs: Mapping[str, File] = {}
    ) -> None:
        """`outputs` are for a step that has no result."""
        before = step.outputs, step.has_succeeded
        step.result, step.outputs = result, result.outputs if result else outputs
        step.has_succeeded = state in SUCCEEDED
        if before[0] is not None and before != (step.outputs, step.has_succeeded):
            # A step need not make the same bytes twice, so what was made from its earlier ones is redone.
            ended = [one for one in step.followers if one.record.state not in UNFINISHED]
            redone = dict.fromkeys([*self._take_off_board(set(step.followers)), *ended])
            self.again(redone, f"{step.name} was made again")
        self._recorder.set_state(step.record, state)
        self._count(step.target, -1)
        unblocked = []
        for waiter in self._blocked_by.pop(step, []):
            blockers = self._blockers[waiter]
            blockers.discard(step)
            if not blockers:
                del self._blockers[waiter]
                unblocked.append(waiter)
        # They go first, so that a target is published while later ones are still being looked up.
        self._ready[:0] = unblocked

    def again(self, steps: Iterable[Step], why: str, pause: float = 0) -> None:
        """Starts steps anew after so many seconds, whether or not they had finished."""
        for step in steps:
            if step.record.state not in UNFINISHED:
                self._count(step.target, 1)
                step.target.is_settled = False
            step.result = None
            self._recorder.interrupt(step.record, why)
            self._recorder.set_state(step.record, "waiting")
            if pause:
                self._paused[step] = time.monotonic() + pause
            else:
                (self._local if step.work else self._ready).append(step)

    def _is_unblocked(self, step: Step) -> bool:
        if blockers := {before for before in step.after if before.record.state in UNFINISHED}:
            self._blockers[step] = blockers
            for before in blockers:
                self._blocked_by[before].append(step)
            return False
        lacking = [before for before in step.after if before.record.state not in SUCCEEDED]
        if lacking and not step.needs.always:
            skipped = all(before.record.state == "skipped" for before in lacking)
            step.record.message = (
                f"it waits for {lacking[0].name}, which {'was skipped' if skipped else 'did not succeed'}"
            )
            self.finish(step, "skipped" if skipped else "not_run")
            return False
        return True

    def _count(self, target: Target, change: int) -> None:
        self._open[target] += change
        if self._open[target]:
            self._complete.pop(target, None)
        else:
            self._complete[target] = 0
