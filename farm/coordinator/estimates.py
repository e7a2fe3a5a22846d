"""How long steps will take and how much memory they will need, from what has been seen of them."""

import time
from collections.abc import Collection, Sequence
from statistics import fmean

from farm.coordinator.graph import Step, Target
from farm.store.history import History, PastRun

# Ranks are seconds. These two lie above any time limit.
SAMPLE_RANK = 1e8
URGENT_RANK = 1e10
MEMORY_MARGIN = 1.2


class Estimates:
    def __init__(self, history: History, default_memory: int) -> None:
        self._history = history
        self._default_memory = default_memory
        # For a step with no run of its own: the seconds and memory of its target's other steps.
        self._typical: dict[Target, tuple[float, int] | None] = {}
        self._turns: dict[Step, int] = {}

    def forget_typical(self) -> None:
        self._typical.clear()

    def last_run(self, step: Step) -> PastRun | None:
        return self._history.of(step.target.history_scope, step.target.name).runs.get(step.name)

    def seconds(self, step: Step) -> float | None:
        if step.needs.is_auxiliary:
            return 0
        known = self.last_run(step) or self._typical_of(step.target)
        return known[0] if known else None

    def memory(self, step: Step) -> int:
        known = self.last_run(step) or self._typical_of(step.target)
        learned = int(known[1] * MEMORY_MARGIN) if known and known[1] else self._default_memory
        return step.needs.memory or learned

    def rank(self, steps: Sequence[Step]) -> float:
        if any(step.urgent for step in steps):
            # In turn: longest first would keep a short one's caller waiting until its time limit.
            return URGENT_RANK - self._turns.setdefault(steps[0], len(self._turns))
        return sum(self.seconds(step) or 0 for step in steps)

    def seconds_left(self, steps: Collection[Step], slots: int) -> float | None:
        """The larger of the work per slot and the longest step. Unknown steps count as average ones."""
        estimates = [self.seconds(step) for step in steps]
        known = [seconds for seconds in estimates if seconds]
        if not known or not slots:
            return None
        average = fmean(known)
        left = [
            max(0, (average if seconds is None else seconds) - _elapsed(step))
            for step, seconds in zip(steps, estimates, strict=True)
        ]
        return round(max(sum(left) / slots, *left), 1)

    def _typical_of(self, target: Target) -> tuple[float, int] | None:
        if target not in self._typical:
            runs = self._history.of(target.history_scope, target.name).runs.values()
            # A step that is still running has shown that its kind takes at least this long.
            so_far = max(map(_elapsed, target.steps), default=0)
            seconds = max(so_far, fmean(run.seconds for run in runs) if runs else 0)
            memory = max((run.memory for run in runs), default=0)
            self._typical[target] = (seconds, memory) if runs or so_far else None
        return self._typical[target]


def _elapsed(step: Step) -> float:
    record = getattr(step, "record", None)
    return time.time() - record.started if record and record.state == "running" and record.started else 0
