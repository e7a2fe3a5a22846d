"""Saves and finds the journals of builds, running or past.

A running build appends segments that hold the records which changed. At its end they become one.
"""

import concurrent.futures
import json
import math
import re
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Literal

from pydantic import BaseModel, TypeAdapter

from farm.errors import FarmError, InputError, suggestion
from farm.journal import ABANDONED_AFTER_SECONDS, BuildRecord, Journal, StepRecord, TargetRecord, Text
from farm.store.backend import Backend, Namespace
from farm.store.reader import Model, StoreReader
from farm.store.store import Store
from farm.system.logging import log
from farm.system.threads import in_background

KEEP_ALIVE_SECONDS = 2
RUN_NAME = re.compile(r"\d{4}-\d\d-\d\d_(\d{4,})")
# So many of the latest builds are searched for a run's name.
RUNS_AMONG = 2000
RECORDS_PER_READ = 50
LISTING_SECONDS = 30
BUILD_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]+")


class Segment(BaseModel):
    version: Literal[1] = 1
    steps: list[StepRecord]
    targets: list[TargetRecord]
    has_all_targets: bool = False
    # By step: how many of its first uses of slots are left out, since earlier segments have them.
    uses_left_out: dict[int, int] = {}
    # Only a build that has ended has these. The second is JSON text, which can hold any path.
    notes: dict[Text, list[Text]] = {}
    extra_json: str = "{}"

    @classmethod
    def of(cls, journal: Journal) -> "Segment":
        steps, extra = list(journal.steps.values()), json.dumps(journal.extra_json)
        return cls(steps=steps, targets=journal.targets, notes=journal.notes, extra_json=extra)

    def add_to(self, journal: Journal) -> Journal:
        for step in self.steps:
            if (count := self.uses_left_out.get(step.number)) and (earlier := journal.steps.get(step.number)):
                step.slot_uses = earlier.slot_uses[:count] + step.slot_uses
            journal.steps[step.number] = step
        journal.targets = self.targets if self.has_all_targets else journal.targets + self.targets
        journal.notes, journal.extra_json = self.notes, json.loads(self.extra_json)
        return journal

    def encode(self) -> bytes:
        """With no `str` between, which would be one more copy of a large build's journal."""
        return TypeAdapter(type(self)).dump_json(self)


class RunningLogs(BaseModel):
    """What an embedded build's running steps have printed, by their numbers."""

    version: Literal[1] = 1
    logs: dict[int, str] = {}


class BucketJournals:
    """Reads the journals that builds have left in their bucket."""

    def __init__(self, backend: Backend, timeout: float, *, is_listed: bool) -> None:
        """Unless it `is_listed`, a build is found there only by its whole id."""
        self.address, self._backend = backend.address, backend
        self._timeout, self._is_listed = timeout, is_listed
        self._ids: list[str] = []
        self._listed_at = -math.inf
        self._check = cache(backend.check_exists)

    def ids(self) -> list[str]:
        """The builds of this host can be seen while the bucket is away, or may not be listed."""
        if self._is_listed and time.monotonic() > self._listed_at + LISTING_SECONDS:
            try:
                listing = in_background(partial(self._backend.entries, "builds"))
                self._ids = [entry.key for entry in listing.result(self._timeout)]
            except (FarmError, concurrent.futures.TimeoutError) as error:
                self._ids = []
                log.warning("builds_not_listed", store=self.address, cause=str(error) or "It is too slow.")
            self._listed_at = time.monotonic()
        return self._ids

    def load(self, model: type[Model], namespace: Namespace, keys: Sequence[str]) -> list[Model | None]:
        self._check()
        return StoreReader(self._backend).load_models(model, namespace, keys)


class Journals:
    def __init__(self, store: Store, owner: str = "", bucket: "BucketJournals | None" = None) -> None:
        """The builds of `owner` are "mine". The `bucket` has those that have ended on other hosts."""
        self._store, self._owner, self._bucket = store, owner, bucket
        # The last record that was saved of each build. The lock keeps an older one from replacing it.
        self._saved: dict[str, BuildRecord] = {}
        self._saving = threading.RLock()
        self._saved_logs: dict[str, dict[int, str]] = {}

    def append(
        self,
        build: BuildRecord,
        steps: Iterable[StepRecord],
        targets: list[TargetRecord],
        saved_uses: Mapping[int, int] = {},
        *,
        anew: bool = False,
    ) -> None:
        """`saved_uses` says for some steps how many of their first uses of slots have been saved."""
        segment = Segment(steps=list(steps), targets=targets, has_all_targets=anew)
        for place, step in enumerate(segment.steps):
            if count := saved_uses.get(step.number):
                segment.steps[place] = step.model_copy(update={"slot_uses": step.slot_uses[count:]})
                segment.uses_left_out[step.number] = count
        if segment.steps or segment.targets:
            self._store.save("journals", {f"{build.id}.{build.segments}": segment.encode()})
            build.segments += 1
        self._save_record(build)

    def save_running_logs(self, build: BuildRecord, logs: dict[int, str]) -> None:
        if logs != self._saved_logs.get(build.id, {}):
            self._store.save(
                "journals", {_logs_key(build): RunningLogs(logs=logs).model_dump_json().encode()}
            )
            self._saved_logs[build.id] = logs

    def running_logs(self, build: BuildRecord) -> dict[int, str]:
        (saved,) = self._store.load_models(RunningLogs, "journals", [_logs_key(build)])
        return saved.logs if saved else {}

    def keep_alive(self, build: str) -> None:
        """Saves a build's last record again, with the time. Any thread may call this."""
        with self._saving:
            record = self._saved.get(build)
            if record and record.state == "running" and time.time() - record.updated > KEEP_ALIVE_SECONDS:
                self._save_record(record.model_copy(update={"updated": time.time()}))

    def conclude(self, journal: Journal) -> None:
        build = journal.build
        self._store.save("journals", {build.id: Segment.of(journal).encode()})
        self._save_record(build)
        self._store.backend.remove("journals", [*_segment_keys(build, 0), _logs_key(build)])

    def ids(self) -> list[str]:
        """Newest first."""
        entries = self._store.backend.entries("builds")
        keys = {entry.key for entry in entries}.union(self._bucket.ids() if self._bucket else ())
        return sorted(filter(BUILD_ID.fullmatch, keys), reverse=True)

    def recent(self, limit: int) -> list[BuildRecord]:
        records = self.records(self.ids()[:limit])
        return sorted(filter(None, records), key=lambda record: -record.started)

    def running(self) -> list[BuildRecord]:
        """Oldest first. However long ago they began, their records are among the last to be saved."""
        entries = [e for e in self._store.backend.entries("builds") if BUILD_ID.fullmatch(e.key)]
        since = max((entry.used for entry in entries), default=0) - ABANDONED_AFTER_SECONDS
        fresh = sorted(entry.key for entry in entries if entry.used >= since)
        records = filter(None, self._store.load_models(BuildRecord, "builds", fresh))
        return [record for record in records if record.current_state == "running"]

    def find(self, name: str) -> BuildRecord:
        """By id, by an unambiguous part of one, by the name of a nightly's run, "last" or "mine"."""
        if name == "last":
            records = self.recent(20)[:1]
        elif name == "mine":
            records = [self._latest_of(self._owner)]
        elif RUN_NAME.fullmatch(name):
            records = [one for one in self.recent(RUNS_AMONG) if one.run.endswith(f"/{name}")]
            if len(records) > 1:
                builds = " or ".join(f"{one.id} ({one.run})" for one in records[:5])
                raise InputError(f"Several archives have a run {name}. Name its build: {builds}.")
        else:
            ids = [name] if BUILD_ID.fullmatch(name) else self.ids()
            matches = [known for known in ids if name and name in known]
            if len(matches) > 1:
                raise InputError(f"{name!r} fits several builds: {', '.join(matches[:5])}. Give more of it.")
            records = list(filter(None, self._load(BuildRecord, "builds", matches, is_over=True)))
        if not records:
            raise InputError(
                f"No build {name!r} is in the store at {self.address}."
                f"{suggestion(name, self.ids()[:100])} `farm status` lists them."
            )
        return records[0]

    def read(self, build: BuildRecord, earlier: Journal | None = None) -> Journal:
        """With an `earlier` reading of the same build, fetches only what has changed since."""
        journal = Journal(build)
        if build.state != "running":
            keys = [build.id]
        elif earlier and not earlier.is_abandoned:
            journal = Journal(build, dict(earlier.steps), list(earlier.targets))
            keys = _segment_keys(build, earlier.build.segments)
        else:
            keys = _segment_keys(build, 0)
        for segment in filter(None, self._load(Segment, "journals", keys, is_over=build.state != "running")):
            segment.add_to(journal)
        return journal.abandoned() if build.current_state == "abandoned" else journal

    def request_cancel(self, build: BuildRecord, by: str) -> None:
        self._store.save("marks", {f"{build.id}.cancel": by.encode()})

    def cancelled_by(self, build: BuildRecord) -> str | None:
        (by,) = self._store.load("marks", [f"{build.id}.cancel"])
        return None if by is None else by.decode()

    @property
    def address(self) -> str:
        return (self._bucket or self._store.backend).address

    def records(self, ids: Sequence[str]) -> list[BuildRecord | None]:
        """For a list, which shows this host's builds even while the bucket fails."""
        try:
            return self._load(BuildRecord, "builds", ids, is_over=True)
        except FarmError:
            return self._load(BuildRecord, "builds", ids, is_over=False)

    def _load(
        self, model: type[Model], namespace: Namespace, keys: Sequence[str], *, is_over: bool
    ) -> list[Model | None]:
        found = dict(zip(keys, self._store.load_models(model, namespace, keys), strict=True))
        if self._bucket and is_over and (lacking := [key for key in keys if found[key] is None]):
            found |= zip(lacking, self._bucket.load(model, namespace, lacking), strict=True)
        return [found[key] for key in keys]

    def _latest_of(self, user: str) -> BuildRecord:
        ids = self.ids()
        for start in range(0, len(ids), RECORDS_PER_READ):
            # Ids order builds only to the second, so the batches overlap.
            batch = self.records(ids[start : start + 2 * RECORDS_PER_READ])
            own = [(at, record) for at, record in enumerate(batch) if record and record.owner == user]
            if own and own[0][0] < RECORDS_PER_READ:
                return max((record for _, record in own), key=lambda record: record.started)
        raise InputError(
            f"No build of {user} is in the store at {self.address}. `farm status` lists everybody's."
        )

    def _save_record(self, build: BuildRecord) -> None:
        with self._saving:
            self._store.save("builds", {build.id: build.model_dump_json().encode()})
            self._saved[build.id] = build.model_copy()


def save_ended(store: Store, journal: Journal) -> None:
    """For a store that has had none of its segments."""
    store.save("journals", {journal.build.id: Segment.of(journal).encode()})
    store.save("builds", {journal.build.id: journal.build.model_dump_json().encode()})


def _logs_key(build: BuildRecord) -> str:
    return f"{build.id}.logs"


def _segment_keys(build: BuildRecord, first: int) -> list[str]:
    return [f"{build.id}.{number}" for number in range(first, build.segments)]
