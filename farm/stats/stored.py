"""The builds' records in a store, and the summaries that make a long period quick to read.

20270104-101500-3fa9c1   one build's record, as a line of JSON
20270104-pack-<digest>   the lines of a day that has ended
202701-sum1-<digest>     the summary of the entries whose names begin so: a day, ten days or a month

Nothing is ever rewritten with other content, and an entry is removed only when a pack has its lines. So any
number of builds may pack at once, with no lock. A summary's digest is that of its entries' names, so one that
is outdated is never read. The names of simulated builds begin with "s".
"""

import contextlib
import json
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from pydantic import ValidationError

from farm.action import digest_of
from farm.errors import FarmError
from farm.stats.record import BuildUsage
from farm.stats.summary import Summary, day_of
from farm.store.store import Store
from farm.system.logging import log

# Raise it when `Summary` changes.
SUMMARY = "-sum1-"
DAY, TEN_DAYS, MONTH = 8, 7, 6
MAX_READS = 4


class _Gone(Exception):
    """An entry was packed after it had been listed."""


def save_usage(store: Store, usage: BuildUsage) -> None:
    store.save("stats", {"s" * usage.simulated + usage.id: f"{usage.model_dump_json()}\n".encode()})


class StoredUsage:
    def __init__(self, store: Store, *, simulated: bool) -> None:
        self._store, self._prefix = store, "s" * simulated
        # A page is asked again and again for the same days, and only today's change.
        self._of_past_days = lru_cache(maxsize=4)(self._of_entries)

    def summary(self, first_day: str, last_day: str) -> Summary:
        """The days are written as in 20270104, and both count."""
        for _ in range(MAX_READS):
            entries, summaries = self._listing()
            # A listing that is made during packing can lack both a day's entries and their pack.
            if _of_ended_days(entries) != _of_ended_days(self._listing()[0]):
                continue
            chosen = [name for name in entries if first_day <= day_of(name) <= last_day]
            past = _of_ended_days(chosen)
            try:
                (summary := Summary()).add(self._of_past_days(past, frozenset(summaries)))
                summary.add(self._of_entries(chosen[len(past) :], summaries))
                return summary
            except _Gone:
                continue
        raise FarmError(f"The builds' records in {self._store.backend.address} keep changing. Try again.")

    def has_any(self) -> bool:
        return bool(self._listing()[0])

    def pack(self, seconds: float = math.inf) -> None:
        """Packs and sums up the periods that have ended. What it has no time for is left to the next call."""
        deadline = time.monotonic() + seconds
        # If an entry is gone, another build is packing.
        with contextlib.suppress(_Gone):
            for _ in self._packing():
                if time.monotonic() > deadline:
                    return

    def _packing(self) -> Iterator[None]:
        """It yields after each write. Unless a day has just ended, it only lists."""
        entries, summaries = self._listing()
        packs, wanted = [], set()
        for day, names in _by_period(_of_ended_days(entries), DAY).items():
            if names[1:]:
                names = [self._pack_day(day, names)]
                yield
            packs += names
        for length in (DAY, TEN_DAYS, MONTH):
            for period, names in _by_period(packs, length).items():
                if period < _today()[:length]:
                    wanted.add(name := _summary_name(period, names))
                    if name not in summaries:
                        self._save(name, self._of_entries(names, summaries).encode())
                        summaries.add(name)
                        yield
        self._remove(summaries - wanted)

    def _pack_day(self, day: str, names: Sequence[str]) -> str:
        lines = self._lines(names)
        self._save(pack := f"{day}-pack-{_digest(lines)}", b"\n".join([*lines.values(), b""]))
        self._remove(set(names) - {pack})
        return pack

    def _of_entries(self, names: Sequence[str], summaries: Iterable[str], length: int = MONTH) -> Summary:
        """From the summaries of the longest periods that have one."""
        total, summaries = Summary(), set(summaries)
        for period, own in _by_period(names, length).items():
            name = _summary_name(period, own)
            (saved,) = (
                self._store.load_models(Summary, "stats", [self._prefix + name])
                if name in summaries
                else [None]
            )
            if saved or length < DAY:
                total.add(saved or self._of_entries(own, summaries, length + 1))
                continue
            for build in sorted(
                filter(None, map(_parse, self._lines(own).values())), key=lambda one: one.started
            ):
                total.add_build(build)
        return total

    def _lines(self, names: Sequence[str]) -> dict[str, bytes]:
        """By build. They stay as they were written, since a later release may have added to them."""
        found = self._store.load("stats", [self._prefix + name for name in names])
        if None in found:
            raise _Gone
        lines = (line for data in found for line in (data or b"").splitlines())
        return dict(sorted((json.loads(line)["id"], line) for line in lines))

    def _listing(self) -> tuple[list[str], set[str]]:
        """The entries in order, and the summaries."""
        own = (
            name.removeprefix(self._prefix)
            for name in self._store.names("stats")
            if name.startswith(self._prefix)
        )
        names = [name for name in own if name[:MONTH].isdecimal()]
        return [name for name in names if "-sum" not in name], {name for name in names if SUMMARY in name}

    def _save(self, name: str, data: bytes) -> None:
        self._store.save("stats", {self._prefix + name: data})

    def _remove(self, names: Iterable[str]) -> None:
        self._store.backend.remove("stats", [self._prefix + name for name in names])


def _today() -> str:
    return time.strftime("%Y%m%d", time.gmtime())


def _of_ended_days(names: Iterable[str]) -> tuple[str, ...]:
    today = _today()
    return tuple(name for name in names if day_of(name) < today)


def _by_period(names: Iterable[str], length: int) -> dict[str, list[str]]:
    periods = defaultdict(list)
    for name in names:
        periods[name[:length]].append(name)
    return periods


def _digest(names: Iterable[str]) -> str:
    return digest_of(" ".join(names).encode())[:16]


def _summary_name(period: str, names: Iterable[str]) -> str:
    return f"{period}{SUMMARY}{_digest(names)}"


def _parse(line: bytes) -> BuildUsage | None:
    try:
        return BuildUsage.model_validate_json(line)
    except ValidationError as error:
        log.warning("record_unreadable", shelf="stats", cause=error.errors()[0]["msg"])
        return None
