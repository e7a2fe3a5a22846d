"""What a period's summary says: who has used the farm, what costs most, and what has grown."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import date, datetime
from typing import Literal, NamedTuple

from farm.stats.period import Period
from farm.stats.record import WaitedSeconds
from farm.stats.stored import StoredUsage
from farm.stats.summary import OBJECT_BYTES, WHEN, Grouping, Series, Summary

Figure = Literal["compile_seconds", "tiling_keys", "object_bytes"]
# In the order of a `Measure`: the least ratio and amount that count as growth. Hosts differ in speed.
GROWTH: dict[Figure, tuple[float, float]] = {
    "compile_seconds": (1.25, 5),
    "tiling_keys": (1, 1),
    "object_bytes": (1.05, 1),
}


class Use(NamedTuple):
    name: str
    builds: int
    slot_seconds: float
    saved_seconds: float
    waited_seconds: float


class OperatorCost(NamedTuple):
    operator: str
    repository: str
    soc: str
    times_compiled: int
    slot_seconds: float


class Growth(NamedTuple):
    operator: str
    repository: str
    soc: str
    # The night's cell that has measured it, if one has.
    cell: str
    before: float
    now: float
    # The builds between which it rose most.
    from_commit: str
    to_commit: str
    from_toolkit: str
    to_toolkit: str
    at: float
    # The number of other SOCs and cells in which it has grown, by no more than here.
    elsewhere: int = 0


class Findings(NamedTuple):
    period: Period
    total: Use
    by_day: dict[date, Use]
    # Each list has the largest first.
    by: dict[Grouping, list[Use]]
    costs: list[OperatorCost]
    growth: dict[Figure, list[Growth]]
    # One for each hour of the day.
    waits: list[WaitedSeconds]


def findings_of(stored: StoredUsage, period: Period) -> Findings:
    summary = stored.summary(f"{period.first:%Y%m%d}", f"{period.last:%Y%m%d}")
    uses = {
        grouping: [Use(name, *use) for name, use in own.items()] for grouping, own in summary.uses.items()
    }
    days = {datetime.strptime(use.name, "%Y%m%d").date(): use for use in sorted(uses.pop("day"))}
    builds, *seconds = map(sum, zip((0, 0, 0, 0), *summary.uses["day"].values(), strict=True))
    return Findings(
        period,
        Use("all", builds, *seconds),
        days,
        {grouping: sorted(own, key=lambda use: (-use.slot_seconds, use)) for grouping, own in uses.items()},
        _costs(summary),
        {figure: _growth(summary, place, figure) for place, figure in enumerate(GROWTH)},
        [WaitedSeconds(*summary.waits.get(hour, ())) for hour in range(24)],
    )


def _costs(summary: Summary) -> list[OperatorCost]:
    found: dict[tuple[str, str, str], tuple[int, float]] = defaultdict(lambda: (0, 0))
    for series in summary.series.values():
        for name, (times, seconds) in series.costs.items():
            earlier = found[key := (name, series.repository, series.soc)]
            found[key] = earlier[0] + times, earlier[1] + seconds
    return sorted(
        (OperatorCost(*key, *cost) for key, cost in found.items()), key=lambda one: (-one.slot_seconds, one)
    )


def _growth(summary: Summary, place: int, figure: Figure) -> list[Growth]:
    """Other builds may be of any branch, so they count only for what no night has measured twice."""
    of_nights = {
        (name, series.repository, series.soc)
        for series in summary.series.values()
        for name, (first, last, _) in series.trends.items()
        if series.cell and first[WHEN] != last[WHEN]
    }
    found = (one for series in summary.series.values() for one in _growth_in(series, place, figure))
    counted = (one for one in found if one.cell or (one.operator, one.repository, one.soc) not in of_nights)
    by_operator: dict[tuple[str, str], list[Growth]] = defaultdict(list)
    for one in sorted(counted, key=lambda one: (one.before - one.now, one)):
        by_operator[one.operator, one.repository].append(one)
    return [most._replace(elsewhere=len(others)) for most, *others in by_operator.values()]


def _growth_in(series: Series, place: int, figure: Figure) -> Iterator[Growth]:
    ratio, amount = GROWTH[figure]
    for name, (first, last, rises) in series.trends.items():
        before, now = first[place], last[place]
        is_known = before or place != OBJECT_BYTES
        if (rise := rises[place]) and is_known and now >= max(before * ratio, before + amount):
            _, before_at, after_at = rise
            (old, old_toolkit), (new, toolkit) = series.builds[before_at], series.builds[after_at]
            where = series.repository, series.soc, series.cell
            yield Growth(name, *where, before, now, old, new, old_toolkit, toolkit, after_at)
