"""Keeps a build's journal: it tells the observers of each change, and saves it to the store."""

import getpass
import os
import secrets
import socket
import time
from collections.abc import Sequence
from contextlib import suppress

from farm.action import StepKind
from farm.errors import FarmError
from farm.journal import (
    UNFINISHED,
    UNSUCCESSFUL,
    BuildRecord,
    Delivery,
    Journal,
    StepRecord,
    StepState,
    TargetRecord,
)
from farm.services import Services


class Observer:
    """Follows a build as it runs. Its methods are called in the build's own thread."""

    def step_changed(self, step: StepRecord) -> None: ...

    def target_settled(self, target: TargetRecord) -> None: ...

    def said(self, text: str) -> None: ...

    def ticked(self, journal: Journal) -> None: ...


class Recorder:
    def __init__(self, services: Services, command: str, title: str, observers: Sequence[Observer]) -> None:
        now = time.time()
        self.build = BuildRecord(
            id=time.strftime(f"%Y%m%d-%H%M%S-{secrets.token_hex(3)}", time.gmtime(now)),
            command=command,
            title=title,
            owner=owner(),
            priority=services.settings.priority,
            started=now,
            updated=now,
            simulated=services.simulate,
        )
        self.journal = Journal(self.build)
        self._services = services
        self._observers = observers
        self._changed: dict[int, StepRecord] = {}
        self._saved_targets = 0

    def register(self, kind: StepKind, name: str, target: str, scope: str) -> StepRecord:
        number = len(self.journal.steps)
        record = self.journal.steps[number] = StepRecord(
            number=number, kind=kind, name=name, target=target, scope=scope
        )
        self.set_state(record, "waiting")
        return record

    def set_state(self, record: StepRecord, state: StepState) -> None:
        record.state = state
        self._changed[record.number] = record
        for observer in self._observers:
            observer.step_changed(record)

    def settle(self, name: str, scope: str, delivery: Delivery | None) -> None:
        if delivery:
            self.journal.targets.append(record := TargetRecord(name=name, scope=scope, delivery=delivery))
            for observer in self._observers:
                observer.target_settled(record)

    def say(self, text: str) -> None:
        for observer in self._observers:
            observer.said(text)

    def warn(self, text: str) -> None:
        if text not in self.build.warnings:
            self.build.warnings.append(text)
            self.say(f"warning: {text}")

    def save(self) -> None:
        self.build.updated, self.build.counts = time.time(), self.journal.count()
        for observer in self._observers:
            observer.ticked(self.journal)
        targets = self.journal.targets[self._saved_targets :]
        self._services.journals.append(self.build, self._changed.values(), targets)
        self._changed, self._saved_targets = {}, self._saved_targets + len(targets)

    def conclude(self, error: FarmError | None, *, stopped: bool) -> None:
        """A build is `stopped` if its producer no longer wants what is unfinished."""
        for record in self.journal.steps.values():
            if record.state in UNFINISHED:
                record.state = "not_run"
        states = {record.state for record in self.journal.steps.values()}
        if "not_run" in states and not (error or stopped or states.intersection(UNSUCCESSFUL)):
            error = FarmError("Some steps did not run, although none failed. Run the build again.")
        self.journal.error = error
        self.journal.conclude()
        try:
            self._services.journals.conclude(self.journal)
        except FarmError as failure:
            if not error:
                self.warn(f"This build's journal was not saved. {failure}")


def owner() -> str:
    user = str(os.getuid())
    with suppress(KeyError, OSError):
        user = getpass.getuser()
    return f"{user}@{socket.gethostname()}"
