"""Adds up a build's wall time by what it was doing."""

from typing import Literal, NamedTuple

from farm.journal import TimeSplit


class Activity(NamedTuple):
    part: Literal["preparing", "waiting_for_worker", "waiting_for_slot", "running"]
    is_short_of_slots: bool = False


PREPARING = Activity("preparing")


class TimeSplitter:
    def __init__(self, started: float) -> None:
        self._activity, self._since = PREPARING, started
        self._seconds = dict.fromkeys(TimeSplit.model_fields, 0.0)

    def begin(self, activity: Activity, now: float) -> None:
        seconds = max(0, now - self._since)
        self._seconds[self._activity.part] += seconds
        self._seconds["short_of_slots"] += seconds * self._activity.is_short_of_slots
        self._activity, self._since = activity, now

    def until(self, now: float) -> TimeSplit:
        self.begin(self._activity, now)
        return TimeSplit(**{part: round(seconds, 3) for part, seconds in self._seconds.items()})
