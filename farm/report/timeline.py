"""When each kernel or job ran, by host and slot."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from farm.record import UNSUCCESSFUL, Journal, StepRecord, StepState


class Span(NamedTuple):
    """In seconds since the build started."""

    start: float
    end: float
    step: StepRecord


@dataclass(slots=True)
class Bar:
    """One span, or several neighbours that are too short to be drawn apart."""

    start: float
    end: float
    state: StepState
    first: StepRecord
    count: int = 1


def tracks(journal: Journal) -> dict[str, dict[int, list[Span]]]:
    """The spans of each host's slots, in order and without overlap."""
    build = journal.build
    steps: dict[tuple[str, int], list[tuple[float, StepRecord]]] = defaultdict(list)
    for step in journal.work:
        # A step that waits again has the start of an attempt whose end is not known.
        if step.started is not None and step.state in ("running", "built", *UNSUCCESSFUL):
            steps[step.worker, step.slot].append((max(0, step.started - build.started), step))
    hosts: dict[str, dict[int, list[Span]]] = defaultdict(dict)
    for host, slot in sorted(steps):
        hosts[host][slot] = list(_spans(sorted(steps[host, slot], key=lambda pair: pair[0]), build.seconds))
    return hosts


def _spans(starts: Sequence[tuple[float, StepRecord]], now: float) -> Iterator[Span]:
    # Starts are noted when the coordinator hears of them, so one can seem to precede the previous end.
    limits = [start for start, _ in starts[1:]] + [now]
    for (start, step), limit in zip(starts, limits, strict=True):
        end = limit if step.state == "running" else min(start + step.seconds, limit)
        yield Span(start, max(start, end), step)


def bars(spans: Sequence[Span], shortest: float) -> list[Bar]:
    """Merges neighbours that ended alike while they fit in `shortest` seconds."""
    merged: list[Bar] = []
    for start, end, step in spans:
        if merged and merged[-1].state == step.state and end - merged[-1].start <= shortest:
            merged[-1].end = end
            merged[-1].count += 1
        else:
            merged.append(Bar(start, end, step.state, step))
    return merged
