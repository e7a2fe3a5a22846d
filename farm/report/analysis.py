"""What a journal adds up to: like failures, the time of each target, and the work of the cache."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, TypeVar

from farm.journal import UNSUCCESSFUL, Journal, StepRecord

Key = TypeVar("Key", bound=Hashable)


class Cost(NamedTuple):
    """The steps of one operator or job that this build ran."""

    target: str
    scope: str
    steps: int
    seconds: float
    longest: float
    memory: int


class Miss(NamedTuple):
    reason: str
    steps: int
    targets: list[str]


class CacheEffect(NamedTuple):
    hits: int
    # What the hits took when they were built.
    seconds_saved: float
    misses: list[Miss]

    @property
    def looked_up(self) -> int:
        return self.hits + sum(miss.steps for miss in self.misses)


def alike(steps: Iterable[StepRecord]) -> list[list[StepRecord]]:
    """Steps that ended in the same way, for the same cause."""
    return list(_grouped(steps, lambda s: (s.state, s.scope, s.message, s.diagnostics)).values())


def slowest(journal: Journal) -> list[Cost]:
    ran = (step for step in journal.work if step.seconds and step.state in ("built", *UNSUCCESSFUL))
    costs = [
        Cost(
            target,
            scope,
            steps=len(steps),
            seconds=sum(step.seconds for step in steps),
            longest=max(step.seconds for step in steps),
            memory=max(step.memory for step in steps),
        )
        for (target, scope), steps in _grouped(ran, lambda step: (step.target, step.scope)).items()
    ]
    return sorted(costs, key=lambda cost: -cost.seconds)


def cache_use(journal: Journal) -> CacheEffect:
    work = journal.work
    hits = [step.seconds for step in work if step.state == "cached"]
    by_reason = _grouped((step for step in work if step.reason), lambda step: step.reason)
    misses = [
        Miss(reason, len(steps), list(dict.fromkeys(step.target for step in steps)))
        for reason, steps in by_reason.items()
    ]
    return CacheEffect(len(hits), sum(hits), sorted(misses, key=lambda miss: -miss.steps))


def _grouped(steps: Iterable[StepRecord], key: Callable[[StepRecord], Key]) -> dict[Key, list[StepRecord]]:
    groups: dict[Key, list[StepRecord]] = defaultdict(list)
    for step in steps:
        groups[key(step)].append(step)
    return groups
