"""When each kernel or job ran, by host and slot."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from farm.journal import UNSUCCESSFUL, Journal, SlotUse, StepRecord, StepState

# As a share of the build's length: about two pixels.
FINEST = 1 / 500
BARS_WANTED = 2000
MAX_TICKS = 8
TICK_STEPS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200)


class Span(NamedTuple):
    """In seconds since the build started."""

    start: float
    end: float
    step: StepRecord
    # How many tiling keys were compiled in it, one after another.
    keys: int = 0


@dataclass(slots=True)
class Bar:
    """One span, or several neighbours that are too short to be drawn apart."""

    start: float
    end: float
    state: StepState
    first: StepRecord
    keys: int
    count: int = 1


class HostRows(NamedTuple):
    """One host, with a row of bars for each slot that it used."""

    host: str
    rows: list[list[Bar]]
    steps: int
    keys: int
    busy: float


def tracks(journal: Journal) -> dict[str, dict[int, list[Span]]]:
    """The spans of each host's slots, in order and without overlap."""
    build = journal.build
    spans: dict[tuple[str, int], list[Span]] = defaultdict(list)
    for step in journal.work:
        # A step that waits again has the start of an attempt whose end is not known.
        if step.started is not None and step.state in ("running", "built", *UNSUCCESSFUL):
            start = max(0, step.started - build.started)
            seconds = build.seconds if step.state == "running" else step.seconds
            for use in step.slot_uses or [SlotUse(step.worker, step.slot, 0, seconds, 0)]:
                spans[use.worker, use.slot].append(Span(start + use.start, start + use.end, step, use.keys))
    hosts: dict[str, dict[int, list[Span]]] = defaultdict(dict)
    for host, slot in sorted(spans):
        hosts[host][slot] = list(_clipped(sorted(spans[host, slot], key=lambda s: s.start), build.seconds))
    return hosts


def _clipped(spans: Sequence[Span], now: float) -> Iterator[Span]:
    # Starts are noted when the coordinator hears of them, so one can seem to precede the previous end.
    for span, limit in zip(spans, [*(span.start for span in spans[1:]), now], strict=True):
        yield span._replace(end=max(span.start, min(span.end, limit)))


def bars(spans: Sequence[Span], longest: float, gap: float) -> list[Bar]:
    """Merges neighbours that ended alike into bars of up to `longest` seconds, but never hides a `gap`."""
    merged: list[Bar] = []
    for start, end, step, keys in spans:
        last = merged[-1] if merged else None
        if last and last.state == step.state and end - last.start <= longest and start - last.end < gap:
            last.end, last.keys, last.count = end, last.keys + keys, last.count + (step is not last.first)
        else:
            merged.append(Bar(start, end, step.state, step, keys))
    return merged


def host_rows(journal: Journal) -> list[HostRows]:
    hosts, whole = tracks(journal), journal.build.seconds
    longest = whole * max(FINEST, sum(map(len, hosts.values())) / BARS_WANTED)
    return [
        HostRows(
            host,
            rows=[bars(spans, longest, whole * FINEST) for spans in slots.values()],
            steps=len({span.step.number for spans in slots.values() for span in spans}),
            keys=sum(span.keys for spans in slots.values() for span in spans),
            busy=sum(span.end - span.start for spans in slots.values() for span in spans),
        )
        for host, slots in hosts.items()
    ]


def ticks(seconds: float) -> list[tuple[float, str]]:
    """Round times along an axis of that length, with their labels."""
    step = next((step for step in TICK_STEPS if seconds / step <= MAX_TICKS), seconds / MAX_TICKS)
    unit, name = (3600, "h") if step >= 3600 else (60, "min") if step >= 60 else (1, "s")
    times = (number * step for number in range(MAX_TICKS))
    return [(time, f"{round(time / unit, 1):g} {name}") for time in times if time < seconds * 0.95]
