"""What the page of statistics draws."""

import math
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException

from farm.errors import InputError
from farm.report import stats
from farm.stats.findings import Findings, findings_of
from farm.stats.period import period_of
from farm.status import FarmStatus

MAX_COLUMNS = 62
MAX_LABELS = 6
MAX_ROWS = 100
PERIODS = {"7": "Week", "30": "Month", "91": "Quarter", "365": "Year"}


class Column(NamedTuple):
    # For the axis, on which most columns have none; and in full.
    label: str
    title: str
    # From the bottom up.
    values: Sequence[float]


def stats_facts(status: FarmStatus, asked: Mapping[str, str]) -> dict[str, Any]:
    try:
        period = period_of(asked.get("from"), asked.get("to"), asked.get("days"))
    except InputError as error:
        raise HTTPException(400, str(error)) from None
    simulated = asked.get("simulated") == "1"
    findings = findings_of(status.stored_usage(simulated=simulated), period)
    by_day = _by_day(findings)
    return {
        **findings._asdict(),
        "words": stats,
        "simulated": simulated,
        "has_others": status.stored_usage(simulated=not simulated).has_any(),
        "advice": stats.advice_on_hosts(findings),
        "days_per_column": _days_per_column(findings),
        "build_columns": [one._replace(values=one.values[:1]) for one in by_day],
        "time_columns": [one._replace(values=one.values[1:3]) for one in by_day],
        "wait_columns": [
            Column(f"{hour:02}:00" * (hour % 4 == 0), f"{hour:02}:00 to {hour + 1:02}:00 UTC", waits)
            for hour, waits in enumerate(findings.waits)
        ],
        "PERIODS": PERIODS,
        "MAX_ROWS": MAX_ROWS,
    }


def _days_per_column(findings: Findings) -> int:
    days = findings.period.days
    return 1 if days <= MAX_COLUMNS else 7 * math.ceil(days / MAX_COLUMNS / 7)


def _by_day(findings: Findings) -> list[Column]:
    """They are counted from the period's end, so that the newest is not the one that has fewer days."""
    period, step = findings.period, _days_per_column(findings)
    sums = [[0.0] * 4 for _ in range(0, period.days, step)]
    for day, use in findings.by_day.items():
        place = (period.last - day).days // step
        sums[place] = [one + more for one, more in zip(sums[place], use[1:], strict=True)]
    columns, labelled = [], math.ceil(len(sums) / MAX_LABELS)
    for number, (place, values) in enumerate(reversed(list(enumerate(sums)))):
        last = period.last - timedelta(place * step)
        first = max(period.first, last - timedelta(step - 1))
        label = f"{first:%m-%d}" if period.days <= 366 else f"{first:%Y-%m}"
        title = str(first) if first == last else f"{first} to {last}"
        columns.append(Column(label * (number % labelled == 0), title, values))
    return columns
