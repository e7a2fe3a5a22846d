"""What the records of some builds add up to. Summaries can be added in turn, so a year takes only a few."""

from collections.abc import Hashable, Mapping, Sequence
from operator import add
from typing import Final, Literal, TypeVar

from pydantic import BaseModel

from farm.stats.record import BuildUsage, Part

# A year has hundreds of thousands of these rows, so they are plain tuples.
# Builds; and seconds of slots, saved by the cache, and waited.
UseRow = tuple[int, float, float, float]
# Compile seconds, tiling keys and object bytes; and the start of the build that has measured them.
Measure = tuple[float, int, int, float]
# An amount, and the starts of the builds before and after it.
Rise = tuple[float, float, float]
# The first measure, the last, and the largest single rise of each of their first three figures.
Trend = tuple[Measure, Measure, tuple[Rise | None, Rise | None, Rise | None]]
Grouping = Literal["day", "user", "repository", "soc"]
Key = TypeVar("Key", bound=Hashable)
Row = TypeVar("Row", bound=tuple[float, ...])
OBJECT_BYTES: Final = 2
WHEN: Final = 3
_NO_RISES = (None, None, None)


class Series(BaseModel):
    """The operators of one repository and SOC, in one cell of the nights or in all other builds."""

    repository: str
    soc: str
    cell: str
    # By operator: how often it was compiled, and the slot seconds.
    costs: dict[str, tuple[int, float]] = {}
    trends: dict[str, Trend] = {}
    # The commit and the toolkit of each build that a trend may name, by its start.
    builds: dict[float, tuple[str, str]] = {}

    def add(self, later: "Series") -> None:
        _add_rows(self.costs, later.costs)
        self.builds |= later.builds
        trends = self.trends
        for name, trend in later.trends.items():
            trends[name] = _joined(trends[name], trend) if name in trends else trend

    def forget_unnamed_builds(self) -> None:
        named = set()
        for first, last, rises in self.trends.values():
            named |= {first[WHEN], last[WHEN], *(when for rise in rises if rise for when in rise[1:])}
        self.builds = {when: build for when, build in self.builds.items() if when in named}


class Summary(BaseModel):
    uses: dict[Grouping, dict[str, UseRow]] = {"day": {}, "user": {}, "repository": {}, "soc": {}}
    # As in `BuildUsage`.
    waits: dict[int, tuple[float, float, float]] = {}
    series: dict[str, Series] = {}

    def add(self, later: "Summary") -> None:
        for grouping, uses in later.uses.items():
            _add_rows(self.uses[grouping], uses)
        _add_rows(self.waits, later.waits)
        for series in later.series.values():
            self._add_series(series)

    def encode(self) -> bytes:
        for series in self.series.values():
            series.forget_unnamed_builds()
        return self.model_dump_json().encode()

    def add_build(self, build: BuildUsage) -> None:
        """Builds must come in the order in which they started."""
        parts, waited = build.parts, sum(one.for_worker + one.for_slot for one in build.waits.values())

        def use(own: Sequence[Part]) -> UseRow:
            return 1, sum(one.slot_seconds for one in own), sum(one.saved_seconds for one in own), waited

        groups: dict[Grouping, dict[str, UseRow]] = {
            "day": {day_of(build.id): use(parts)},
            "user": {build.user: use(parts)},
            "repository": {
                p.repository: use([o for o in parts if o.repository == p.repository]) for p in parts
            },
            "soc": {p.soc: use([o for o in parts if o.soc == p.soc]) for p in parts},
        }
        for grouping, uses in groups.items():
            _add_rows(self.uses[grouping], uses)
        _add_rows(self.waits, {hour: (*waits,) for hour, waits in build.waits.items()})
        for part in parts:
            if part.operators:
                self._add_series(_series_of(part, build.started))

    def _add_series(self, later: Series) -> None:
        if (key := "\n".join([later.repository, later.soc, later.cell])) not in self.series:
            self.series[key] = Series(repository=later.repository, soc=later.soc, cell=later.cell)
        self.series[key].add(later)


def day_of(build: str) -> str:
    """A build's id begins with the date of its start in UTC, as in 20270104."""
    return build[:8]


def _series_of(part: Part, started: float) -> Series:
    series = Series(repository=part.repository, soc=part.soc, cell=part.cell)
    for one in part.operators:
        if one.slot_seconds:
            series.costs[one.name] = 1, one.slot_seconds
        if one.kernels:
            measure = one.compile_seconds, one.tiling_keys, one.object_bytes, started
            series.trends[one.name] = measure, measure, _NO_RISES
            series.builds[started] = part.commit, part.toolkit
    return series


def _add_rows(rows: dict[Key, Row], more: Mapping[Key, Row]) -> None:
    for key, row in more.items():
        rows[key] = tuple(map(add, rows[key], row)) if key in rows else row  # type: ignore[assignment]


def _joined(earlier: Trend, later: Trend) -> Trend:
    first, before, rises = earlier
    after, last, later_rises = later
    # Most operators do not change on most days.
    if before[:WHEN] == after[:WHEN] and later_rises == _NO_RISES:
        return first, last, rises
    # A size of 0 is unknown, so the nearest one that is known stands in.
    first, last = _with_size(first, after), _with_size(last, before)

    def largest(figure: int) -> Rise | None:
        amount = after[figure] - before[figure]
        is_known = figure != OBJECT_BYTES or before[figure]
        between = (amount, before[WHEN], after[WHEN]) if amount > 0 and is_known else None
        return max(filter(None, (rises[figure], between, later_rises[figure])), default=None)

    return first, last, (largest(0), largest(1), largest(OBJECT_BYTES))


def _with_size(measure: Measure, other: Measure) -> Measure:
    seconds, keys, size, when = measure
    return seconds, keys, size or other[OBJECT_BYTES], when
