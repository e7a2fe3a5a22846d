"""When each kernel or job ran, by host and slot; how busy the slots were; and what ran last."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median
from typing import Literal, NamedTuple

from farm.journal import Attempt, Journal, SlotUse, StepRecord, StepState, WorkerSlots
from farm.report.analysis import seconds_run
from farm.report.formatting import full_name
from farm.system.text import counted, duration

# As a share of the build's length: about two pixels.
FINEST = 1 / 500
BARS_WANTED = 2000
MAX_TICKS = 8
# A tiling key is slow if it takes so many times as long as its kernel's typical one.
SLOW_KEY_FACTOR = 2
TICK_STEPS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200)
Ending = StepState | Literal["retried", "stopped", "killed"]


class Span(NamedTuple):
    """In seconds since the build started."""

    start: float
    end: float
    step: StepRecord
    use: SlotUse
    # None for the step's last.
    attempt: Attempt | None = None

    @property
    def ending(self) -> Ending:
        """A tiling key has its own."""
        if self.use.key and self.use.outcome:
            return self.use.outcome
        return "retried" if self.attempt else "stopped" if self.step.stopped else self.step.state


@dataclass(slots=True)
class Bar:
    """One span, or several neighbours that are too short to be drawn apart."""

    start: float
    end: float
    state: Ending
    first: StepRecord
    keys: int
    # The tiling key, if it is just one.
    key: str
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
    worker: str
    # The tiling key that has held it up, if one has.
    key: str
    # For how long nothing else ran.
    seconds_alone: float


class Timeline:
    def __init__(self, journal: Journal) -> None:
        self._build = build = journal.build
        spans: dict[tuple[str, int], list[Span]] = defaultdict(list)
        for step in journal.work:
            for span in _spans_of(step, build.started, build.updated):
                spans[span.use.worker, span.use.slot].append(span)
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
        own = [span for span in spans if span.step is last.step]
        others = max((span.end for span in spans if span.step is not last.step), default=0)
        if slow := _slow_last_key(own):
            rest = max(span.end for span in own if span.use.key not in ("", slow.use.key))
            alone = max(0, slow.end - max(slow.start, others, rest))
            return LastWait(last.step, slow.use.worker, slow.use.key, round(alone, 3))
        # Nobody knows when a lost attempt really ended.
        ran = (span for span in own if not (span.attempt and span.attempt.fault == "lost"))
        alone = _seconds_covered(ran, since=others)
        return LastWait(last.step, last.step.worker, "", round(alone, 3))

    def sentences(self) -> Iterator[str]:
        """Why the build took as long as it did."""
        if last := self.last_wait:
            alone = (
                f", which ran alone for {duration(last.seconds_alone)}" if last.seconds_alone >= 0.1 else ""
            )
            key = f"tiling key {last.key} of " if last.key else ""
            yield f"The build waited last for {key}{full_name(last.step)} on {last.worker}{alone}."
        if (busy := self.busy) is not None:
            slots = sum(offer.slots for offer in self._build.workers.values())
            yield f"The build has kept its {counted(slots, 'slot')} {busy:.0%} busy."

    def _rows_of(self, host: str, longest: float) -> HostRows:
        whole, slots = self._build.seconds, self.tracks[host]
        spans = [span for own in slots.values() for span in own]
        # The journals of release 0.1 tell only of the slots that were used.
        offer = self._build.workers.get(host) or WorkerSlots(slots=len(slots))
        busy = sum((span.end - span.start) * span.step.slots for span in spans)
        return HostRows(
            host,
            offer.slots,
            rows=[bars(own, longest, whole * FINEST) for own in slots.values()] if spans else [],
            steps=len({span.step.number for span in spans}),
            keys=sum(span.use.keys for span in spans),
            busy=busy,
            # A worker that is drained finishes its steps.
            offered=max(busy, offer.slots * (whole - offer.absent_seconds)),
        )


def _spans_of(step: StepRecord, origin: float, now: float) -> Iterator[Span]:
    runs: list[tuple[Attempt | StepRecord, float, list[SlotUse]]] = [
        (attempt, attempt.seconds, attempt.slot_uses) for attempt in step.attempts
    ]
    if (seconds := seconds_run(step, now)) or step.state not in ("waiting", "cached", "not_run"):
        runs.append((step, seconds, step.uses_until(now)))
    for run, seconds, uses in runs:
        if run.started is not None:
            start, attempt = run.started - origin, run if isinstance(run, Attempt) else None
            for use in uses or [SlotUse(run.worker, run.slot, 0, seconds, 0)]:
                # A build may have joined a kernel that was running.
                if start + use.end >= 0:
                    yield Span(max(0, start + use.start), start + use.end, step, use, attempt)


def _seconds_covered(spans: Iterable[Span], since: float) -> float:
    """Between its attempts, and between its tiling keys, a step may wait and not run."""
    seconds = 0.0
    for span in sorted(spans, key=lambda span: span.start):
        seconds, since = seconds + max(0, span.end - max(span.start, since)), max(since, span.end)
    return seconds


def _slow_last_key(spans: Sequence[Span]) -> Span | None:
    """The longest attempt at a kernel's last tiling key, if the kernel has waited for it."""
    keys = [span for span in spans if span.use.key and not span.attempt]
    if not keys:
        return None
    last = max(keys, key=lambda span: span.end)
    slow = max(
        (span for span in keys if span.use.key == last.use.key), key=lambda span: span.end - span.start
    )
    rest = [span.end - span.start for span in keys if span.use.key != last.use.key]
    afterwards = max(span.end for span in spans) - last.end
    return slow if rest and slow.end - slow.start > max(SLOW_KEY_FACTOR * median(rest), afterwards) else None


def _clipped(spans: Sequence[Span], now: float) -> Iterator[Span]:
    # Starts are noted when the coordinator hears of them, so one can seem to precede the previous end.
    for span, limit in zip(spans, [*(span.start for span in spans[1:]), now], strict=True):
        yield span._replace(end=max(span.start, min(span.end, limit)))


def bars(spans: Sequence[Span], longest: float, gap: float) -> list[Bar]:
    """Merges neighbours that ended alike into bars of up to `longest` seconds, but never hides a `gap`."""
    merged: list[Bar] = []
    for span in spans:
        start, end, step, use, _ = span
        last = merged[-1] if merged else None
        if last and last.state == span.ending and end - last.start <= longest and start - last.end < gap:
            last.end, last.keys, last.key = end, last.keys + use.keys, ""
            last.count += step is not last.first
        else:
            merged.append(Bar(start, end, span.ending, step, use.keys, use.key))
    return merged


def ticks(seconds: float) -> list[tuple[float, str]]:
    """Round times along an axis of that length, with their labels."""
    step = next((step for step in TICK_STEPS if seconds / step <= MAX_TICKS), seconds / MAX_TICKS)
    unit, name = (3600, "h") if step >= 3600 else (60, "min") if step >= 60 else (1, "s")
    times = (number * step for number in range(MAX_TICKS))
    return [(time, f"{round(time / unit, 1):g} {name}") for time in times if time < seconds * 0.92]
