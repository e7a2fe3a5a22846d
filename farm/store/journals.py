"""Saves and finds the journals of builds, running or past.

A running build appends segments that hold the records which changed. At its end they become one.
"""

import re
from collections.abc import Iterable
from typing import Literal

from pydantic import BaseModel

from farm.errors import InputError, suggestion
from farm.journal import ABANDONED_AFTER_SECONDS, BuildRecord, Journal, StepRecord, TargetRecord
from farm.store.store import Store

_BUILD_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]+")


class Segment(BaseModel):
    version: Literal[1] = 1
    steps: list[StepRecord]
    targets: list[TargetRecord]

    def encode(self) -> bytes:
        return self.model_dump_json().encode()


class Journals:
    def __init__(self, store: Store) -> None:
        self._store = store

    def append(self, build: BuildRecord, steps: Iterable[StepRecord], targets: list[TargetRecord]) -> None:
        segment = Segment(steps=list(steps), targets=targets)
        if segment.steps or segment.targets:
            self._store.save("journals", {f"{build.id}.{build.segments}": segment.encode()})
            build.segments += 1
        self._save_record(build)

    def conclude(self, journal: Journal) -> None:
        build = journal.build
        whole = Segment(steps=list(journal.steps.values()), targets=journal.targets)
        self._store.save("journals", {build.id: whole.encode()})
        self._save_record(build)
        self._store.backend.remove("journals", _segment_keys(build, 0))

    def ids(self) -> list[str]:
        """Newest first."""
        entries = self._store.backend.entries("builds")
        return sorted((entry.key for entry in entries if _BUILD_ID.fullmatch(entry.key)), reverse=True)

    def recent(self, limit: int) -> list[BuildRecord]:
        records = self._store.load_models(BuildRecord, "builds", self.ids()[:limit])
        return sorted(filter(None, records), key=lambda record: -record.started)

    def running(self) -> list[BuildRecord]:
        """Oldest first. However long ago they began, their records are among the last to be saved."""
        entries = [e for e in self._store.backend.entries("builds") if _BUILD_ID.fullmatch(e.key)]
        since = max((entry.used for entry in entries), default=0) - ABANDONED_AFTER_SECONDS
        fresh = sorted(entry.key for entry in entries if entry.used >= since)
        records = filter(None, self._store.load_models(BuildRecord, "builds", fresh))
        return [record for record in records if record.current_state == "running"]

    def find(self, name: str) -> BuildRecord:
        """By id, by an unambiguous part of one, or "last"."""
        if name == "last":
            records = self.recent(20)[:1]
        else:
            ids = [name] if _BUILD_ID.fullmatch(name) else self.ids()
            matches = [known for known in ids if name and name in known]
            if len(matches) > 1:
                raise InputError(f"{name!r} fits several builds: {', '.join(matches[:5])}. Give more of it.")
            records = list(filter(None, self._store.load_models(BuildRecord, "builds", matches)))
        if not records:
            raise InputError(
                f"No build {name!r} is in the store at {self._store.backend.address}."
                f"{suggestion(name, self.ids()[:100])} `farm status` lists them."
            )
        return records[0]

    def read(self, build: BuildRecord, earlier: Journal | None = None) -> Journal:
        """With an `earlier` reading of the same build, fetches only what has changed since."""
        journal = Journal(build)
        if build.state != "running":
            keys = [build.id]
        elif earlier:
            journal = Journal(build, dict(earlier.steps), list(earlier.targets))
            keys = _segment_keys(build, earlier.build.segments)
        else:
            keys = _segment_keys(build, 0)
        for segment in filter(None, self._store.load_models(Segment, "journals", keys)):
            journal.steps.update((step.number, step) for step in segment.steps)
            journal.targets += segment.targets
        return journal

    def request_cancel(self, build: BuildRecord, by: str) -> None:
        self._store.save("marks", {f"{build.id}.cancel": by.encode()})

    def cancelled_by(self, build: BuildRecord) -> str | None:
        (by,) = self._store.load("marks", [f"{build.id}.cancel"])
        return None if by is None else by.decode()

    def _save_record(self, build: BuildRecord) -> None:
        self._store.save("builds", {build.id: build.model_dump_json().encode()})


def _segment_keys(build: BuildRecord, first: int) -> list[str]:
    return [f"{build.id}.{number}" for number in range(first, build.segments)]
