"""What a journal adds up to: like failures, attempts, the time of each target, and the cache's work."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from farm.action import TilingKeyCounts
from farm.journal import Journal, StepRecord, without_key_note

Key = TypeVar("Key", bound=Hashable)


class Cost(NamedTuple):
    """The steps of one operator or job that this build ran, with all their attempts."""

    target: str
    scope: str
    steps: int
    seconds: float
    longest: float
    memory: int


class MissGroup(NamedTuple):
    """The steps that missed the cache for one reason."""

    reason: str
    # The changes that the reason only counts.
    rest: list[str]
    steps: int
    targets: list[str]
    # The number of its first step.
    first: int


class CacheEffect(NamedTuple):
    hits: int
    # What the hits, and the cached tiling keys of the misses, took when they were built.
    seconds_saved: float
    misses: list[MissGroup]

    @property
    def looked_up(self) -> int:
        return self.hits + sum(miss.steps for miss in self.misses)


def alike(steps: Iterable[StepRecord]) -> list[list[StepRecord]]:
    """Steps that ended in the same way, for the same cause."""
    return list(_grouped(steps, lambda step: (step.state, step.cause, _further_cause(step))).values())


def hosts_of_all(steps: Sequence[StepRecord]) -> list[str]:
    """Where steps that failed alike have run. Empty if one has not, since then no host can be the cause."""
    hosts = [step.hosts for step in steps]
    return sorted({host for own in hosts for host in own}) if all(hosts) else []


def _further_cause(step: StepRecord) -> str:
    """A compiler's first error says it all. What follows differs with a kernel's dtypes and tiling keys."""
    names_an_error = step.kind == "compile" and without_key_note(step.message) in step.diagnostics
    return "" if names_an_error else step.without_own_name(step.diagnostics)


def retried(journal: Journal) -> list[StepRecord]:
    """Those that have lost the most time come first."""
    return sorted((step for step in journal.work if step.attempts), key=lambda step: -step.seconds_lost)


def seconds_run(step: StepRecord, now: float) -> float:
    """The slot time of its last attempt in this build."""
    if step.state == "running":
        return step.slot_seconds_until(now)
    return 0 if step.state in ("cached", "waiting") else step.seconds


def seconds_spent(step: StepRecord, now: float) -> float:
    """Of all its attempts in this build."""
    return step.seconds_lost + seconds_run(step, now)


def slowest(journal: Journal) -> list[Cost]:
    def seconds(step: StepRecord) -> float:
        return seconds_spent(step, journal.build.updated)

    ran = filter(seconds, journal.work)
    costs = [
        Cost(
            target,
            scope,
            steps=len(steps),
            seconds=sum(map(seconds, steps)),
            longest=max(map(seconds, steps)),
            memory=max(step.memory for step in steps),
        )
        for (target, scope), steps in _grouped(ran, lambda step: (step.target, step.scope)).items()
    ]
    return sorted(costs, key=lambda cost: -cost.seconds)


def cache_use(journal: Journal) -> CacheEffect:
    work = journal.work
    hits = sum(step.state == "cached" for step in work)
    by_reason = _grouped((step for step in work if step.reason), lambda step: step.reason)
    misses = [
        MissGroup(
            reason,
            list(dict.fromkeys(change for step in steps for change in step.rest_of_reason)),
            len(steps),
            list(dict.fromkeys(step.target for step in steps)),
            steps[0].number,
        )
        for reason, steps in by_reason.items()
    ]
    saved = sum(step.seconds_saved for step in work)
    return CacheEffect(hits, saved, sorted(misses, key=lambda miss: -miss.steps))


def key_totals(steps: Iterable[StepRecord]) -> TilingKeyCounts | None:
    """Of the kernels that have come to their tiling keys. A cached kernel does not."""
    every = [step.tiling_keys for step in steps if step.tiling_keys]
    built: Counter[str] = Counter()
    for counts in every:
        built.update(counts.built)
    numbers = [
        name for name, field in TilingKeyCounts.model_fields.items() if field.annotation in (int, float)
    ]
    sums = {name: sum(getattr(one, name) for one in every) for name in numbers}
    return TilingKeyCounts(built=dict(sorted(built.items())), **sums) if every else None


def _grouped(steps: Iterable[StepRecord], key: Callable[[StepRecord], Key]) -> dict[Key, list[StepRecord]]:
    groups: dict[Key, list[StepRecord]] = defaultdict(list)
    for step in steps:
        groups[key(step)].append(step)
    return groups
