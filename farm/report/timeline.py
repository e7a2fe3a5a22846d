"""When each kernel or job ran, by host and slot; how busy the slots were; and what ran last."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from farm.journal import Attempt, Journal, SlotUse, StepRecord, StepState, WorkerSlots
from farm.report.analysis import seconds_run
from farm.report.formatting import full_name
from farm.system.text import counted, duration

# As a share of the build's length: about two pixels.
FINEST = 1 / 500
BARS_WANTED = 2000
MAX_TICKS = 8
TICK_STEPS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200)
Ending = StepState | Literal["retried", "stopped"]


class Span(NamedTuple):
    """In seconds since the build started."""

    start: float
    end: float
    step: StepRecord
    # How many tiling keys were compiled in it, one after another.
    keys: int = 0
    # None for the step's last.
    attempt: Attempt | None = None

    @property
    def ending(self) -> Ending:
        return "retried" if self.attempt else "stopped" if self.step.stopped else self.step.state


@dataclass(slots=True)
class Bar:
    """One span, or several neighbours that are too short to be drawn apart."""

    start: float
    end: float
    state: Ending
    first: StepRecord
    keys: int
    count: int = 1


class HostRows(NamedTuple):
    """One host, with a row of bars for each of its slots, or no row if it ran nothing."""

    host: str
    slots: int
    rows: list[list[Bar]]
    steps: int
    keys: int
    # In seconds, added up over its slots.
    busy: float
    offered: float


class LastWait(NamedTuple):
    step: StepRecord
    # For how long nothing else ran.
    seconds_alone: float


class Timeline:
    def __init__(self, journal: Journal) -> None:
        self._build = build = journal.build
        spans: dict[tuple[str, int], list[Span]] = defaultdict(list)
        self._undrawn: dict[str, float] = defaultdict(float)
        for step in journal.work:
            for host, seconds in _undrawn_keys(step, build.updated):
                self._undrawn[host] += seconds
            for use, span in _spans_of(step, build.started, build.updated):
                spans[use.worker, use.slot].append(span)
        # The spans of each host's slots, in order and without overlap.
        self.tracks: dict[str, dict[int, list[Span]]] = {
            host: {slot: [] for slot in range(offer.slots)} for host, offer in build.workers.items()
        }
        for (host, slot), own in spans.items():
            own.sort(key=lambda span: span.start)
            self.tracks.setdefault(host, {})[slot] = list(_clipped(own, build.seconds))
        self.tracks = {host: dict(sorted(slots.items())) for host, slots in sorted(self.tracks.items())}

    @cached_property
    def hosts(self) -> list[HostRows]:
        used = sum(bool(spans) for slots in self.tracks.values() for spans in slots.values())
        longest = self._build.seconds * max(FINEST, used / BARS_WANTED)
        return [self._rows_of(host, longest) for host in self.tracks]

    @property
    def busy(self) -> float | None:
        """The share of the workers' slots that the build has used."""
        workers = [host for host in self.hosts if host.host in self._build.workers]
        offered = sum(host.offered for host in workers)
        return round(sum(host.busy for host in workers) / offered, 3) if offered else None

    @property
    def last_wait(self) -> LastWait | None:
        spans = [span for slots in self.tracks.values() for own in slots.values() for span in own]
        if not spans or self._build.current_state == "running":
            return None
        last = max(spans, key=lambda span: (span.end, -span.start))
        start = min(span.start for span in spans if span.step is last.step)
        others = max((span.end for span in spans if span.step is not last.step), default=0)
        return LastWait(last.step, round(last.end - max(start, others), 3))

    def sentences(self) -> Iterator[str]:
        """Why the build took as long as it did."""
        if last := self.last_wait:
            alone = (
                f", which ran alone for {duration(last.seconds_alone)}" if last.seconds_alone >= 0.1 else ""
            )
            yield f"The build waited last for {full_name(last.step)} on {last.step.worker}{alone}."
        if (busy := self.busy) is not None:
            slots = sum(offer.slots for offer in self._build.workers.values())
            yield f"The build has kept its {counted(slots, 'slot')} {busy:.0%} busy."

    def _rows_of(self, host: str, longest: float) -> HostRows:
        whole, slots = self._build.seconds, self.tracks[host]
        spans = [span for own in slots.values() for span in own]
        # The journals of release 0.1 tell only of the slots that were used.
        offer = self._build.workers.get(host) or WorkerSlots(slots=len(slots))
        busy = sum((span.end - span.start) * span.step.slots for span in spans) + self._undrawn[host]
        return HostRows(
            host,
            offer.slots,
            rows=[bars(own, longest, whole * FINEST) for own in slots.values()] if spans else [],
            steps=len({span.step.number for span in spans}),
            keys=sum(span.keys for span in spans),
            busy=busy,
            # A worker that is drained finishes its steps.
            offered=max(busy, offer.slots * (whole - offer.absent_seconds)),
        )


def _spans_of(step: StepRecord, origin: float, now: float) -> Iterator[tuple[SlotUse, Span]]:
    runs: list[tuple[Attempt | StepRecord, float]] = [(attempt, attempt.seconds) for attempt in step.attempts]
    if (seconds := seconds_run(step, now)) or step.state not in ("waiting", "cached", "not_run"):
        runs.append((step, seconds))
    for run, seconds in runs:
        if run.started is not None:
            start, attempt = max(0, run.started - origin), run if isinstance(run, Attempt) else None
            for use in run.slot_uses or [SlotUse(run.worker, run.slot, 0, seconds, 0)]:
                yield use, Span(start + use.start, start + use.end, step, use.keys, attempt)


def _undrawn_keys(step: StepRecord, now: float) -> Iterator[tuple[str, float]]:
    """Until a kernel ends, it is drawn in one slot, and only the sum of its tiling keys' times is known."""
    if (keys := step.tiling_keys) and (step.state == "running" or step.stopped):
        for host, number in keys.built.items():
            drawn = seconds_run(step, now) if host == step.worker else 0
            yield host, max(0, keys.built_seconds * number / (keys.done - keys.cached) - drawn)


def _clipped(spans: Sequence[Span], now: float) -> Iterator[Span]:
    # Starts are noted when the coordinator hears of them, so one can seem to precede the previous end.
    for span, limit in zip(spans, [*(span.start for span in spans[1:]), now], strict=True):
        yield span._replace(end=max(span.start, min(span.end, limit)))


def bars(spans: Sequence[Span], longest: float, gap: float) -> list[Bar]:
    """Merges neighbours that ended alike into bars of up to `longest` seconds, but never hides a `gap`."""
    merged: list[Bar] = []
    for span in spans:
        start, end, step, keys, _ = span
        last = merged[-1] if merged else None
        if last and last.state == span.ending and end - last.start <= longest and start - last.end < gap:
            last.end, last.keys, last.count = end, last.keys + keys, last.count + (step is not last.first)
        else:
            merged.append(Bar(start, end, span.ending, step, keys))
    return merged


def ticks(seconds: float) -> list[tuple[float, str]]:
    """Round times along an axis of that length, with their labels."""
    step = next((step for step in TICK_STEPS if seconds / step <= MAX_TICKS), seconds / MAX_TICKS)
    unit, name = (3600, "h") if step >= 3600 else (60, "min") if step >= 60 else (1, "s")
    times = (number * step for number in range(MAX_TICKS))
    return [(time, f"{round(time / unit, 1):g} {name}") for time in times if time < seconds * 0.92]
