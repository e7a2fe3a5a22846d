"""Shows a running build on stderr: a bar on a terminal, plain lines elsewhere."""

import contextlib
import math
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence

from farm.action import TilingKeyCounts
from farm.coordinator.recorder import Observer
from farm.journal import (
    INTERRUPTED,
    UNFINISHED,
    UNSUCCESSFUL,
    Journal,
    StepRecord,
    StepState,
    TargetRecord,
    Wait,
)
from farm.report.analysis import key_totals
from farm.report.formatting import (
    STATE_WORDS,
    describe_keys,
    describe_overdue,
    describe_time_left,
    describe_waiting,
)
from farm.system.text import duration, printable

QUIET_SECONDS = 30
# On a slow day, every step is.
MAX_OVERDUE_NAMED = 5


class Messages(Observer):
    """Prints what a build says, and what it begins to wait for."""

    def __init__(self, prefix: str = "") -> None:
        self.waits: Sequence[Wait] = ()
        self._prefix, self._last_line = prefix, time.monotonic()
        # When each wait was last seen. One that comes and goes, or whose figures change, is told only once.
        self._waits_seen: dict[tuple[str, ...], float] = {}

    def said(self, text: str) -> None:
        self._last_line = time.monotonic()
        print(self._prefix + printable(text), file=sys.stderr, flush=True)

    def waiting(self, waits: Sequence[Wait]) -> None:
        self.waits, now = waits, time.monotonic()
        for wait in waits:
            key = (wait.cause, wait.needs or wait.reason, wait.cure)
            if now - self._waits_seen.get(key, -math.inf) > QUIET_SECONDS:
                self.said(wait.text)
            self._waits_seen[key] = now


class PlainProgress(Messages):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[StepState] = Counter()
        self.running: dict[int, StepRecord] = {}
        self.preparing: StepRecord | None = None
        self.time_left, self.running_done = "", 0.0
        self.keys: TilingKeyCounts | None = None
        self._states: dict[int, StepState] = {}
        self._reported: set[str] = set()
        self._overdue: set[int] = set()

    @property
    def total(self) -> int:
        return len(self._states)

    @property
    def done(self) -> int:
        return self.total - sum(self.counts[state] for state in UNFINISHED)

    def step_changed(self, step: StepRecord) -> None:
        if step.state in UNSUCCESSFUL and step.cause not in self._reported:
            self._reported.add(step.cause)
            first_line = step.message.partition("\n")[0]
            place = f" on {step.worker}" if step.worker else ""
            self.said(f"{step.name}: {STATE_WORDS[step.state]}{place}: {first_line}")
        if step.is_preparation:
            self.preparing = step if step.state == "running" else None
        if step.is_auxiliary or step.is_preparation:
            return
        if before := self._states.get(step.number):
            self.counts[before] -= 1
        was_retried = before == "running" and step.state == "waiting" and step.attempts
        if was_retried and (attempt := step.attempts[-1]).fault != INTERRUPTED:
            self.said(f"{step.name}: trying again; on {attempt.worker}, {attempt.message}")
        if step.overdue and step.number not in self._overdue and len(self._overdue) < MAX_OVERDUE_NAMED:
            self._overdue.add(step.number)
            self.said(f"{step.name} on {step.worker} is {describe_overdue(step)}.")
        self._states[step.number] = step.state
        self.counts[step.state] += 1
        if step.state == "running":
            self.running[step.number] = step
        else:
            self.running.pop(step.number, None)

    def target_settled(self, target: TargetRecord) -> None:
        if target.delivery == "published":
            self.said(f"[{self.done}/{self.total}] published {target.name} ({target.scope})")

    def ticked(self, journal: Journal) -> None:
        self.time_left, self.keys = describe_time_left(journal.build), key_totals(journal.steps.values())
        self.running_done = journal.build.running_done
        self.break_silence()

    def break_silence(self) -> None:
        if time.monotonic() - self._last_line > QUIET_SECONDS:
            keys = f"; tiling keys: {describe_keys(self.keys)}" if self.keys else ""
            count = "" if self.preparing else f"[{self.done}/{self.total}] "
            self.said("\n".join([f"{count}{self.status()}{keys}", *(wait.summary for wait in self.waits)]))

    def status(self) -> str:
        if self.preparing:
            return f"preparing the tree, for {duration(self.preparing.seconds_until(time.time()))}"
        shown = [state for state in STATE_WORDS if state not in ("built", "waiting") and self.counts[state]]
        parts = [f"{self.counts[state]:,} {STATE_WORDS[state]}" for state in shown]
        # The time comes first, since a narrow terminal cuts the line short.
        return ", ".join(filter(None, [self.time_left, describe_waiting(self.waits), *parts])) or "waiting"


@contextlib.contextmanager
def progress() -> Iterator[Observer]:
    # A dumb terminal, such as an editor's, cannot redraw a bar.
    if not sys.stderr.isatty() or os.environ.get("TERM") in ("dumb", "unknown"):
        yield PlainProgress()
        return
    from farm.report.progress_bar import BarProgress

    with (observer := BarProgress()).live:
        yield observer
