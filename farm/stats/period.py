"""The days that statistics cover, in UTC."""

from datetime import date, datetime, timedelta, timezone
from typing import NamedTuple

from farm.errors import InputError

USUAL_DAYS = 30
EARLIEST = date(2000, 1, 1)


class Period(NamedTuple):
    """Both days count."""

    first: date
    last: date

    @property
    def days(self) -> int:
        return (self.last - self.first).days + 1


def period_of(first: str | None, last: str | None, days: str | None) -> Period:
    """From a user's words. It ends today, unless they say otherwise."""
    if days and not (days.isdecimal() and len(days) < 6 and int(days)):
        raise InputError(f"{days[:40]!r} is no number of days. Write one from 1 to 99999.")
    if first and days:
        raise InputError("Give either the first day or the number of days.")
    end = _day(last) if last else datetime.now(timezone.utc).date()
    start = _day(first) if first else max(EARLIEST, end - timedelta(int(days or USUAL_DAYS) - 1))
    if start > end:
        raise InputError(
            f"The period would begin on {start}, after its end on {end}. Name an earlier first day."
        )
    return Period(start, end)


def _day(text: str) -> date:
    try:
        return max(EARLIEST, datetime.strptime(text.strip(), "%Y-%m-%d").date())
    except ValueError:
        raise InputError(f"{text[:40]!r} is no date. Write year, month and day, as in 2027-01-31.") from None
