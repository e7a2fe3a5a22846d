"""What a journal adds up to: like failures, the time of each target, and the work of the cache."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, TypeVar

from farm.action import KeyCounts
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
    # What the hits, and the cached tiling keys of the misses, took when they were built.
    seconds_saved: float
    misses: list[Miss]

    @property
    def looked_up(self) -> int:
        return self.hits + sum(miss.steps for miss in self.misses)


def alike(steps: Iterable[StepRecord]) -> list[list[StepRecord]]:
    """Steps that ended in the same way, for the same cause."""
    return list(_grouped(steps, lambda s: (s.state, s.scope, s.cause, s.diagnostics)).values())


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
    keys = key_totals(work)
    saved = sum(hits) + (keys.cached_seconds if keys else 0)
    return CacheEffect(len(hits), saved, sorted(misses, key=lambda miss: -miss.steps))


def key_totals(steps: Iterable[StepRecord]) -> KeyCounts | None:
    """Of the kernels that have come to their tiling keys. A cached kernel does not."""
    every = [step.tiling_keys for step in steps if step.tiling_keys]
    built: Counter[str] = Counter()
    for counts in every:
        built.update(counts.built)
    numbers = [name for name, field in KeyCounts.model_fields.items() if field.annotation in (int, float)]
    sums = {name: sum(getattr(one, name) for one in every) for name in numbers}
    return KeyCounts(built=dict(sorted(built.items())), **sums) if every else None


def _grouped(steps: Iterable[StepRecord], key: Callable[[StepRecord], Key]) -> dict[Key, list[StepRecord]]:
    groups: dict[Key, list[StepRecord]] = defaultdict(list)
    for step in steps:
        groups[key(step)].append(step)
    return groups
