"""Targets and their steps, which a producer hands to a build, and which steps are ready to start."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from farm.action import SANDBOX, Action, Result
from farm.board.messages import CacheUse, Needs
from farm.coordinator.recorder import Recorder
from farm.journal import UNFINISHED, Delivery, StepRecord, StepState
from farm.settings import KeyMode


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

    # The build fills these in.
    result: Result | None = field(default=None, init=False)
    exit_status: int = field(default=0, init=False)
    # Most likely: nothing that they read has changed since it last ran.
    keys_are_cached: bool = field(default=False, init=False)
    record: StepRecord = field(init=False)
    target: "Target" = field(init=False)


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

    def is_ready(self) -> bool:
        """Delivery, and giving up, wait while this is false."""
        return True

    def check_result(self, result: Result) -> str | None:
        """Why a step has failed although it ran to the end, if it has."""
        return None

    def excuse(self, step: Step) -> str | None:
        """Why a step that has failed should only count as not run, if it should."""
        return None

    def deliver(self) -> Delivery | None:
        """Every step has a result. After a MissingBlob, it is called again once they are rebuilt."""
        return None

    def give_up(self) -> Delivery | None:
        """Every step has ended, and some have no result."""
        return None

    def localise(self, text: str) -> str:
        """A message or a log, with its sandbox paths put in the user's terms."""
        return text.replace(f"{SANDBOX}/", "").replace(SANDBOX, ".")

    def name_input(self, path: str) -> str:
        """What the user calls a file of the sandbox."""
        return path


class Graph:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._ready: list[Step] = []
        self._blockers: dict[Step, set[Step]] = {}
        self._blocked_by: dict[Step, list[Step]] = defaultdict(list)
        # The targets that are yet to be settled, with their number of unfinished steps.
        self._open: Counter[Target] = Counter()
        self._complete: dict[Target, None] = {}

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
        for step in target.steps:
            step.target = target
            step.record = self._recorder.register(step.needs.kind, step.name, target.name, target.scope)
        self._count(target, len(target.steps))
        self._ready += target.steps

    def take_ready(self) -> list[Step]:
        """The steps whose predecessors all have results. The others are set aside until they do."""
        candidates, self._ready = self._ready, []
        return [step for step in candidates if self._is_unblocked(step)]

    def complete_targets(self) -> list[Target]:
        return [target for target in self._complete if target.is_ready()]

    def settle(self, target: Target) -> None:
        del self._open[target]
        self._complete.pop(target, None)

    def finish(self, step: Step, state: StepState, result: Result | None = None) -> None:
        step.result = result
        self._recorder.set_state(step.record, state)
        self._count(step.target, -1)
        for waiter in self._blocked_by.pop(step, []):
            blockers = self._blockers[waiter]
            blockers.discard(step)
            if not blockers:
                del self._blockers[waiter]
                self._ready.append(waiter)

    def again(self, steps: Iterable[Step]) -> None:
        """Starts steps anew, whether or not they had finished."""
        for step in steps:
            if step.record.state not in UNFINISHED:
                self._count(step.target, 1)
            step.result = None
            self._recorder.set_state(step.record, "waiting")
            self._ready.append(step)

    def _is_unblocked(self, step: Step) -> bool:
        if blockers := {before for before in step.after if before.record.state in UNFINISHED}:
            self._blockers[step] = blockers
            for before in blockers:
                self._blocked_by[before].append(step)
            return False
        if lacking := [before for before in step.after if before.result is None]:
            skipped = all(before.record.state == "skipped" for before in lacking)
            step.record.message = (
                f"it waits for {lacking[0].name}, which {'was skipped' if skipped else 'did not succeed'}"
            )
            self.finish(step, "skipped" if skipped else "not_run")
        return not lacking

    def _count(self, target: Target, change: int) -> None:
        self._open[target] += change
        if self._open[target]:
            self._complete.pop(target, None)
        else:
            self._complete[target] = None
