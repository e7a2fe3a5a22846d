"""Which steps can go ahead, and which targets are complete."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from farm.action import Result
from farm.coordinator.recorder import Recorder
from farm.coordinator.steps import Step, Target
from farm.journal import UNFINISHED, StepState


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
            self._recorder.enrol(step, target)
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
        self._recorder.set_state(step, state)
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
            self._recorder.set_state(step, "waiting")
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
