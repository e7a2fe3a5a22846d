"""How long steps will take and how much memory they will need, from what has been seen of them."""

import time
from bisect import bisect_left
from collections.abc import Collection, Iterable, Sequence
from itertools import accumulate

from farm.board.messages import MEMORY_MARGIN, URGENT_RANK
from farm.coordinator.graph import Step, Target
from farm.store.history import Duration, History, PastRun, TargetHistory, mean_duration

# A step is overdue once it has run for so many times what was expected, and so many seconds more.
OVERDUE_FACTOR = 1.25
OVERDUE_SECONDS = 1
# However long a step has run, this share of its time is taken to be left.
LEAST_LEFT = 0.1


class Estimates:
    def __init__(self, history: History, default_memory: int) -> None:
        self._history = history
        self._default_memory = default_memory
        # For a step with no run of its own: the time and memory of its target's other steps.
        self._typical: dict[Target, tuple[Duration, int] | None] = {}
        self._turns: dict[Step, int] = {}
        # Of each step that was built: its time over that of its run before, and the latter.
        self._paces: list[tuple[float, float]] = []

    def forget_typical(self) -> None:
        self._typical.clear()

    def last_run(self, step: Step) -> PastRun | None:
        return self._history_of(step.target).runs.get(step.name)

    def duration(self, step: Step) -> Duration | None:
        if step.needs.is_auxiliary:
            return Duration(0, 0)
        if step.name in (history := self._history_of(step.target)).runs:
            return history.duration(step.name, step.tiling_keys, keys_are_cached=step.keys_are_cached)
        typical = self._typical_of(step.target)
        return typical[0] if typical else None

    def memory(self, step: Step) -> int:
        known = self.last_run(step) or self._typical_of(step.target)
        learned = int(known[1] * MEMORY_MARGIN) if known and known[1] else self._default_memory
        return step.needs.memory or learned

    def rank(self, steps: Sequence[Step]) -> float:
        if any(step.urgent for step in steps):
            # In turn: longest first would keep a short one's caller waiting until its time limit.
            return URGENT_RANK - self._turns.setdefault(steps[0], len(self._turns))
        return sum(duration.work for duration in map(self.duration, steps) if duration)

    def note_built(self, usual_seconds: float, seconds: float) -> None:
        if usual_seconds:
            self._paces.append((seconds / usual_seconds, usual_seconds))

    def overdue(self, steps: Iterable[Step]) -> list[Step]:
        """A build in which all is slow has only its first steps overdue."""
        factor, now = max(1, _median(self._paces)) * OVERDUE_FACTOR, time.time()
        return [
            step
            for step in steps
            if step.record.state == "running" and step.record.usual_seconds and step.record.slots_in_use
            if now - step.progressed_at > self._usual_pause(step) * factor + OVERDUE_SECONDS
        ]

    def _usual_pause(self, step: Step) -> float:
        """A kernel's time depends on the slots that its tiling keys get. The longest pause does not."""
        history = self._history_of(step.target)
        if step.record.tiling_keys and step.name in history.keys:
            return history.duration(step.name, "farm").wall
        return step.record.usual_seconds

    def left(self, steps: Collection[Step]) -> dict[Step, Duration]:
        """Unknown steps count as average ones. Empty if nothing says how long any of them will take."""
        pace = self._pace(steps)
        estimates = [self._at_pace(step, pace) for step in steps]
        known = [duration for duration in estimates if duration and duration.work]
        if not known or not any(map(self._is_predictable, steps)):
            return {}
        average = mean_duration(known)
        return {step: _left(step, whole or average) for step, whole in zip(steps, estimates, strict=True)}

    def _is_predictable(self, step: Step) -> bool:
        record = step.record
        if record.overdue or step.needs.is_auxiliary:
            return False
        if record.usual_seconds or (record.tiling_keys and record.tiling_keys.done):
            return True
        # Its target's other steps speak for it, until it has outrun them all.
        elapsed = record.seconds_until(time.time())
        return any(run.seconds > elapsed for run in self._history_of(step.target).runs.values())

    def _pace(self, steps: Iterable[Step]) -> float:
        """How many times longer than before this build's steps take. Running ones can only show it slower."""
        finished = _median(self._paces)
        running = [
            (max(finished, _so_far(step).work / usual), usual)
            for step in steps
            if step.record.state == "running" and (usual := step.record.usual_seconds)
        ]
        return _median(self._paces + running)

    def _at_pace(self, step: Step, pace: float) -> Duration | None:
        """A step with no run of its own is judged by its target's others, which show the pace already."""
        duration = self.duration(step)
        if duration and step.record.usual_seconds:
            return Duration(duration.work * pace, duration.wall * pace)
        return duration

    def _history_of(self, target: Target) -> TargetHistory:
        return self._history.of(target.history_scope, target.name)

    def _typical_of(self, target: Target) -> tuple[Duration, int] | None:
        if target not in self._typical:
            history = self._history_of(target)
            past = history.typical_duration(target.steps[0].tiling_keys)
            # A step that is still running has shown that its kind takes at least this long.
            duration = max([past or Duration(0, 0), *map(_so_far, target.steps)])
            memory = max((run.memory for run in history.runs.values()), default=0)
            self._typical[target] = (duration, memory) if past or duration.work else None
        return self._typical[target]


def _median(paces: list[tuple[float, float]]) -> float:
    """By weight, so that neither one step that hangs nor many tiny ones decide."""
    paces.sort()
    weights = list(accumulate(weight for _, weight in paces))
    return paces[bisect_left(weights, weights[-1] / 2)][0] if paces else 1


def _so_far(step: Step) -> Duration:
    """What a running step has shown that it takes in all."""
    record = getattr(step, "record", None)
    if not (record and record.state == "running" and record.started):
        return Duration(0, 0)
    if (keys := record.tiling_keys) and keys.done:
        front_end = keys.front_end_seconds
        return Duration(front_end + keys.total * keys.mean_seconds, front_end + keys.mean_seconds)
    elapsed = time.time() - record.started
    return Duration(elapsed, elapsed)


def _left(step: Step, whole: Duration) -> Duration:
    if step.record.state != "running":
        return whole
    if (keys := step.record.tiling_keys) and keys.done:
        # A later batch is known only from the step's last run.
        later = 0 if step.keys_are_cached else max(0, whole.work - _so_far(step).work)
        return Duration(keys.left * keys.mean_seconds + later, keys.mean_seconds if keys.left else 0)
    elapsed = _so_far(step).wall
    return Duration(*(max(part - elapsed, LEAST_LEFT * max(part, elapsed)) for part in whole))
