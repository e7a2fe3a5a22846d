"""A period's statistics as text and as JSON, and the wording that their page shares."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from farm.report.tables import fitted_table, table
from farm.stats.findings import Figure, Findings, Growth, Use
from farm.stats.record import WaitedSeconds
from farm.stats.summary import Grouping
from farm.system.git import COMMIT_SHOWN
from farm.system.text import counted, duration, fitted, size

GROUPINGS: dict[Grouping, str] = {"user": "user", "repository": "repository", "soc": "SOC"}
FIGURES: dict[Figure, tuple[str, Callable[[float], str]]] = {
    "compile_seconds": ("compile time", duration),
    "tiling_keys": ("tiling keys", "{:,.0f}".format),
    "object_bytes": ("object size", size),
}
# A worker takes a moment to begin even when it is idle, so less than this for each build is no wait.
NO_WAIT_SECONDS = 2
BAR_WIDTH = 24


def hours(seconds: float) -> str:
    return duration(seconds) if seconds < 3600 else f"{seconds / 3600:,.1f} h"


def name_of(use: Use) -> str:
    """Jobs have no SOC, and those of a night no repository."""
    return use.name or "(none)"


def describe_place(growth: Growth) -> str:
    others = f" and {growth.elsewhere:,} more" * bool(growth.elsewhere)
    return (growth.cell or f"{growth.repository}:{growth.soc}") + others


def describe_growth(growth: Growth, figure: Figure) -> str:
    show = FIGURES[figure][1]
    return f"{show(growth.before)} to {show(growth.now)}"


def describe_rise(growth: Growth) -> str:
    """When it rose most, with the commits as `git log` takes them."""
    old, new = growth.from_commit[:COMMIT_SHOWN], growth.to_commit[:COMMIT_SHOWN]
    commits = (
        "no commit is known" if not (old and new) else f"{old}..{new}" if old != new else f"still at {new}"
    )
    toolkit = [f"toolkit {growth.from_toolkit} to {growth.to_toolkit}"] * (
        growth.from_toolkit != growth.to_toolkit
    )
    return ", ".join([time.strftime("%Y-%m-%d", time.gmtime(growth.at)), commits, *toolkit])


def advice_on_hosts(findings: Findings) -> str:
    def worst_hour(seconds: Callable[[WaitedSeconds], float]) -> str:
        return f"most of all from {max(range(24), key=lambda hour: seconds(findings.waits[hour])):02}:00 UTC"

    total, least = (
        WaitedSeconds(*map(sum, zip(*findings.waits, strict=True))),
        NO_WAIT_SECONDS * findings.total.builds,
    )
    if total.for_slot > least:
        text = (
            f"Builds had no slot at all for {hours(total.for_slot)}, {worst_hour(lambda one: one.for_slot)}."
        )
        text += " More hosts would help then."
    elif total.short_of_slots > least:
        text = "Builds hardly waited to start, but could have used more slots for "
        text += f"{hours(total.short_of_slots)}, {worst_hour(lambda one: one.short_of_slots)}. "
        text += "More hosts would make them shorter."
    else:
        text = "Builds hardly waited for slots, so more hosts would not help."
    if total.for_worker > least:
        text += f" For {hours(total.for_worker)}, no worker could take their work."
    return text


def stats_json(findings: Findings) -> dict[str, Any]:
    def rows(items: Sequence[Any]) -> list[dict[str, Any]]:
        return [
            {k: round(v, 2) if isinstance(v, float) else v for k, v in one._asdict().items()} for one in items
        ]

    return {
        "from": str(findings.period.first),
        "to": str(findings.period.last),
        "total": rows([findings.total])[0],
        "by_day": rows([use._replace(name=str(day)) for day, use in findings.by_day.items()]),
        **{f"by_{grouping}": rows(uses) for grouping, uses in findings.by.items()},
        "costs": rows(findings.costs),
        "growth": {figure: rows(found) for figure, found in findings.growth.items()},
        "waits_by_hour": rows(findings.waits),
    }


def stats_text(findings: Findings, limit: int) -> str:
    """Each table has at most `limit` rows."""
    period, total = findings.period, findings.total
    headline = (
        f"From {period.first} to {period.last}, {counted(total.builds, 'build')} used "
        f"{hours(total.slot_seconds)} of slots and waited for {hours(total.waited_seconds)}. "
        f"The cache saved {hours(total.saved_seconds)}."
    )
    return "\n\n".join([fitted(headline), *_tables(findings, limit), _waits_text(findings)])


def _tables(findings: Findings, limit: int) -> Iterator[str]:
    def rest(items: Sequence[object]) -> str:
        return f"\nand {len(items) - limit:,} more; see --limit" * (len(items) > limit)

    for grouping, uses in findings.by.items():
        rows = ((name_of(use), f"{use.builds:,}", *map(hours, use[2:])) for use in uses[:limit])
        yield table((GROUPINGS[grouping].upper(), "BUILDS", "SLOT TIME", "SAVED", "WAITED"), rows) + rest(
            uses
        )
    if costs := findings.costs:
        cells = ((*cost[:3], f"{cost.times_compiled:,}", hours(cost.slot_seconds)) for cost in costs[:limit])
        yield table(("COSTLIEST OPERATOR", "REPOSITORY", "SOC", "TIMES", "SLOT TIME"), cells) + rest(costs)
    for figure, found in findings.growth.items():
        grown = [
            (
                (one.operator, describe_place(one), describe_growth(one, figure)),
                [f"most on {describe_rise(one)}"],
            )
            for one in found[:limit]
        ]
        if grown:
            yield fitted_table(("GROWN OPERATOR", "WHERE", FIGURES[figure][0].upper()), grown) + rest(found)
    if not any(findings.growth.values()):
        yield "No operator has grown."


def _waits_text(findings: Findings) -> str:
    most = max(map(sum, findings.waits))
    rows = [
        (f"{hour:02}:00", *map(hours, waits), "#" * max(1, round(BAR_WIDTH * sum(waits) / most)))
        for hour, waits in enumerate(findings.waits)
        if any(waits)
    ]
    by_hour = [table(("UTC", "FOR A WORKER", "FOR A SLOT", "SHORT OF SLOTS", ""), rows)] if rows else []
    return "\n".join([*by_hour, fitted(advice_on_hosts(findings))])
