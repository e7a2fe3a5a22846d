"""Keeps a build's journal: it tells the observers of each change, and saves it to the store."""

import math
import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from farm.action import Result, StepKind
from farm.board.messages import KeyProgress
from farm.coordinator.time_split import PREPARING, Activity, TimeSplitter
from farm.errors import FarmError
from farm.journal import (
    INTERRUPTED,
    UNFINISHED,
    UNSUCCESSFUL,
    Attempt,
    BuildRecord,
    Delivery,
    Journal,
    StepRecord,
    StepState,
    TargetRecord,
    TimeSplit,
    Wait,
)
from farm.services import Services
from farm.system.retrying import tolerating
from farm.waits import WaitMessage

# Only work counts as a kernel or a job. `StepRecord` says how reports show the others.
Role = Literal["work", "preparation", "check"]


class Observer:
    """Follows a build as it runs. Its methods are called in the build's own thread."""

    def step_changed(self, step: StepRecord) -> None: ...

    def step_succeeded(self, step: StepRecord, result: Result) -> None: ...

    def target_settled(self, target: TargetRecord) -> None: ...

    def said(self, text: str) -> None: ...

    def waiting(self, waits: Sequence[Wait]) -> None:
        """All that the build waits for now. It comes at each tick, and when the producer begins to wait."""

    def ticked(self, journal: Journal) -> None: ...

    def input_accepted(self, build: BuildRecord) -> None:
        """The build can be found by its id, and its user may leave."""


@dataclass
class _EndedUses:
    """How many uses of slots have ended. A build that has joined a running step lacks the first of them."""

    on_worker: int = 0
    in_record: int = 0
    saved: int = 0


class Recorder:
    def __init__(self, services: Services, command: str, title: str, observers: Sequence[Observer]) -> None:
        now = time.time()
        self.build = BuildRecord(
            id=time.strftime(f"%Y%m%d-%H%M%S-{secrets.token_hex(3)}", time.gmtime(now)),
            command=command,
            title=title,
            owner=services.settings.owner,
            priority=services.settings.priority,
            started=now,
            updated=now,
            simulated=services.simulate,
            cache_from=[source.address for source in services.sources],
            bucket=services.bucket.url if services.bucket else "",
            time_split=TimeSplit(),
        )
        self.journal = Journal(self.build)
        # The numbers of the steps that the producer no longer wants.
        self.dropped: set[int] = set()
        self._services = services
        self._observers = observers
        self._changed: dict[int, StepRecord] = {}
        self._saved_targets = 0
        # Of the running steps that have told of their slots, by number.
        self._uses: dict[int, _EndedUses] = {}
        self._time = TimeSplitter(now)
        # What the producer has said that it waits for, and what the steps on the board wait for.
        self._wait_messages: list[WaitMessage] = []
        self.waits_on_board: list[Wait] = []

    def register(self, kind: StepKind, name: str, target: str, scope: str, role: Role) -> StepRecord:
        record = StepRecord(number=len(self.journal.steps), kind=kind, name=name, target=target, scope=scope)
        record.is_preparation, record.is_check = role == "preparation", role == "check"
        self.journal.steps[record.number] = record
        self.set_state(record, "waiting")
        return record

    def set_state(self, record: StepRecord, state: StepState) -> None:
        record.state = state
        if state != "running":
            record.overdue = False
            self._uses.pop(record.number, None)
        self._changed[record.number] = record
        for observer in self._observers:
            observer.step_changed(record)

    def note_result(self, record: StepRecord, result: Result) -> None:
        for observer in self._observers:
            observer.step_succeeded(record, result)

    def note_progress(self, record: StepRecord, progress: KeyProgress, received: float) -> None:
        uses = self._uses.setdefault(record.number, _EndedUses())
        # A worker that has had no answer sends some again.
        ended = progress.ended[max(0, uses.on_worker - progress.sent) :]
        record.slot_uses[uses.in_record :] = [*ended, *progress.running]
        uses.on_worker, uses.in_record = progress.sent + len(progress.ended), uses.in_record + len(ended)
        # It may have started before this build joined it, and an event may be heard late.
        record.started = min(record.started or math.inf, received - progress.seconds)

    def end_attempt(self, record: StepRecord, attempt: Attempt) -> None:
        """Moves the times of a step that will start again into its list of attempts."""
        timing: dict[str, object] = {"slot": record.slot, "started": record.started}
        if not attempt.seconds:
            record.cut_off(time.time())
            timing |= {"seconds": record.seconds, "slot_uses": record.slot_uses}
        record.attempts = [*record.attempts, attempt.model_copy(update=timing)]
        record.started, record.seconds, record.slot_uses, record.tiling_keys = None, 0, [], None

    def interrupt(self, record: StepRecord, why: str, at_most_until: float = math.inf) -> None:
        """Ends the attempt of a step that will wait again through no fault of its own, if it had started."""
        if record.started is not None:
            if not record.seconds:
                record.cut_off(min(time.time(), at_most_until))
            figures = {"worker": record.worker, "seconds": record.seconds, "slot_uses": record.slot_uses}
            self.end_attempt(record, Attempt(fault=INTERRUPTED, message=why, **figures))

    def settle(
        self, name: str, scope: str, delivery: Delivery | None, earlier: TargetRecord | None
    ) -> TargetRecord | None:
        """A target that is delivered again keeps its one record."""
        if delivery is None:
            return earlier
        if earlier:
            earlier.delivery = earlier.delivery if delivery == "unchanged" else delivery
            return earlier
        self.journal.targets.append(record := TargetRecord(name=name, scope=scope, delivery=delivery))
        for observer in self._observers:
            observer.target_settled(record)
        return record

    def describe(self, fields: Mapping[str, object]) -> None:
        for name, value in fields.items():
            if isinstance(value, list):
                value = list(dict.fromkeys([*getattr(self.build, name), *value]))
            setattr(self.build, name, value)
        self.build.toolkit = next(iter(self.build.toolkits), "")

    def say(self, text: str) -> None:
        if isinstance(text, WaitMessage):
            # It is told even if it is over by now.
            self._wait_messages = [*(one for one in self._wait_messages if not one.is_over), text]
            self._update_waits()
        else:
            self._tell(text)

    def note_activity(self, on_board: Activity) -> None:
        """The build does this from now on. Before it can post steps, it may have to wait for a worker."""
        lacks_worker = any(one.wait.lacks_worker and not one.is_over for one in self._wait_messages)
        is_waiting = lacks_worker and on_board == PREPARING
        self._time.begin(Activity("waiting_for_worker") if is_waiting else on_board, time.time())

    def warn(self, text: str) -> None:
        if text not in self.build.warnings:
            self.build.warnings.append(text)
            self._tell(f"warning: {text}")

    def save(self, *, anew: bool = False) -> None:
        """`anew` is for when the store may have lost what was saved so far."""
        if anew:
            self._changed, self._saved_targets = dict(self.journal.steps), 0
        self.build.updated = time.time()
        self.build.time_split = self._time.until(self.build.updated)
        self._wait_messages = [one for one in self._wait_messages if not one.is_over]
        self._update_waits()
        self.journal.update_counts()
        self.build.running_done = self.journal.running_done()
        for observer in self._observers:
            observer.ticked(self.journal)
        targets = self.journal.targets[self._saved_targets :]
        saved_uses = {} if anew else {number: uses.saved for number, uses in self._uses.items()}
        with tolerating("`farm status` and `farm cancel` cannot see this build", self.warn):
            self._services.journals.append(self.build, self._changed.values(), targets, saved_uses, anew=anew)
            for uses in self._uses.values():
                uses.saved = uses.in_record
            self._changed, self._saved_targets = {}, self._saved_targets + len(targets)

    def accept_input(self) -> None:
        self.save()
        for observer in self._observers:
            observer.input_accepted(self.build)

    def end_work(self, ended: float) -> None:
        """From now on, no step waits or runs."""
        self._wait_messages, self.waits_on_board = [], []
        self._time.begin(PREPARING, ended)
        self.build.time_split = self._time.until(ended)

    def conclude(self, error: FarmError | None, ended: float, *, stopped: bool) -> None:
        """A build is `stopped` if its producer no longer wants what is unfinished."""
        for record in self.journal.steps.values():
            if record.state in UNFINISHED:
                for name, value in record.as_left_at(ended).items():
                    setattr(record, name, value)
        states = {record.state for record in self.journal.steps.values() if record.number not in self.dropped}
        if "not_run" in states and not (error or stopped or states.intersection(UNSUCCESSFUL)):
            error = FarmError("Some steps did not run, although none failed. Run the build again.")
        self.journal.error = error
        self.journal.conclude()

    def save_conclusion(self) -> None:
        try:
            self._services.journals.conclude(self.journal)
        except FarmError as failure:
            if not self.journal.error:
                self.warn(f"This build's journal was not saved. {failure}")

    def _update_waits(self) -> None:
        self.build.waits = [*(one.wait for one in self._wait_messages), *self.waits_on_board]
        if any(wait.lacks_worker for wait in self.build.waits):
            self.build.seconds_left = None
        for observer in self._observers:
            observer.waiting(self.build.waits)

    def _tell(self, text: str) -> None:
        for observer in self._observers:
            observer.said(text)
