"""Looks at a farm, or at the embedded builds of this host, without starting or waiting for anything."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from farm.board.messages import LogSoFar, LostWorker, QueueInfo, WorkerInfo
from farm.board.totals import read_totals
from farm.errors import FarmError, InputError, suggestion
from farm.journal import BuildRecord, Journal, StepRecord
from farm.publish.run_manifest import read_manifest
from farm.report.saved_journal import known_archives, read_journal, run_named, run_of_build
from farm.report.tables import BUILD_WORDS, describe_results
from farm.services import Services
from farm.settings import Settings
from farm.stats.stored import StoredUsage
from farm.store.journals import BUILD_ID, RUN_NAME, RUNS_AMONG, Journals
from farm.store.local_tier import FetchingTier
from farm.store.store import Store

if TYPE_CHECKING:
    from farm.board.board import Board

Answer = TypeVar("Answer")


class Roster(NamedTuple):
    workers: list[WorkerInfo]
    queues: list[QueueInfo]
    lost: list[LostWorker]


class FarmStatus:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings.impatient()
        self._outage_seconds = settings.redis_grace
        self._services = Services(self.settings, only_reads=True)
        self.is_remote = self._services.is_remote
        self.journals = self._services.journals
        self._usage: dict[bool, StoredUsage] = {}

    def where_to_find(self, name: str) -> "FarmStatus":
        """A build that has run with --local is in this host's store. If both fit, the later counts."""
        here = self.settings.without_farm()
        if here.records_place == self.settings.records_place:
            return self
        try:
            own = Journals(Services(here).records, here.owner).find(name)
        except FarmError:
            return self
        try:
            if name not in own.id and self.journals.find(name).started > own.started:
                return self
        except InputError:
            pass
        except FarmError as error:
            # The farm may have a later build, whose verdict differs.
            raise FarmError(f"{error} For this host's own latest build, name {own.id}.") from error
        return FarmStatus(here.model_copy(update={"redis_grace": self._outage_seconds}))

    def store_with(self, digests: Iterable[str | None], pack: str) -> Store:
        """The store, after those files have been fetched from a bucket's pack if need be."""
        if isinstance(store := self._services.store, FetchingTier):
            store.fetch_from_pack(filter(None, digests), pack)
        return self._services.store

    def builds(self, limit: int) -> list[BuildRecord]:
        """All that are running, then the newest of the rest."""
        running = {build.id: build for build in reversed(self.journals.running())}
        return [*running.values(), *(b for b in self.journals.recent(limit) if b.id not in running)]

    def journal(self, build: BuildRecord, earlier: Journal | None = None) -> Journal:
        """With an `earlier` reading of the same build, fetches only what has changed since."""
        if (
            earlier
            and earlier.build == build
            and earlier.is_abandoned == (build.current_state == "abandoned")
        ):
            return earlier
        journal = self.journals.read(build, earlier)
        # A build that ended meanwhile has taken its segments away.
        if build.state == "running" and (latest := self.journals.find(build.id)).state != "running":
            return self.journal(latest)
        if build.counts and not journal.steps and build.current_state != "running":
            raise InputError(
                f"The steps of build {build.id} were removed from the store, which keeps within store_limit. "
                f"Its state was {BUILD_WORDS[build.current_state]}: {describe_results(build)}."
            )
        return journal

    def find(self, name: str, earlier: Mapping[str, Journal] = {}) -> Journal:
        """From the store, or else from a nightly's archive. `earlier` has readings by the builds' ids."""
        build = None
        try:
            build = self.journals.find(name)
            return self.journal(build, earlier.get(build.id))
        except InputError:
            if (known := earlier.get(name)) and known.build.run and known.build.state != "running":
                return known
            if (run := self._archived_run(name, build)) and (journal := read_journal(run)):
                return journal
            raise

    def journal_of_run(self, run: Path) -> Journal | None:
        """None if the folder is no run that has ended. The first release kept no journal there."""
        return read_journal(run) or (self.find(manifest.build) if (manifest := read_manifest(run)) else None)

    def _archived_run(self, name: str, build: BuildRecord | None) -> Path | None:
        """A sweep may have left the build's record, and taken only its steps."""
        if build:
            return Path(build.run) if build.run else None
        if BUILD_ID.fullmatch(name):
            return run_of_build(self._archives(), name)
        return run_named(self._archives(), name) if RUN_NAME.fullmatch(name) else None

    def _archives(self) -> set[Path]:
        """Those that this user has written to, and those of the nights that are still in the store."""
        of_others = {Path(build.run).parent for build in self.journals.recent(RUNS_AMONG) if build.run}
        return of_others.union(known_archives(self.settings.home))

    def last_log(self, build: BuildRecord, step: StepRecord) -> str | None:
        """What a step had printed, if its submitter has not put that into the journal."""
        if build.state != "running" or not step.ticket:
            return None
        if build.socket or not self.is_remote:
            return self.journals.running_logs(build).get(step.number)
        data = self._services.board.last_log(build.id, step.ticket)
        return data.decode(errors="replace") if data else None

    def logs_on_board(self, build: BuildRecord, steps: Sequence[StepRecord]) -> dict[int, LogSoFar]:
        """Of those that are running on a worker, by their numbers."""
        running = [step for step in steps if step.state == "running" and step.ticket]
        if not running or not (build.socket or self.is_remote):
            return {}
        try:
            board = self._embedded_board(build.socket) if build.socket else self._services.board
            logs = board.logs([step.ticket for step in running])
        except FarmError:
            if not build.socket:
                raise
            # The build has just ended, or belongs to another host that shares the store.
            return {}
        return {step.number: log for step, log in zip(running, logs, strict=True) if log.token}

    def follow(self, journal: Journal) -> Iterator[Journal]:
        """Each new reading, until the build has ended or is abandoned."""
        yield journal
        while journal.build.state == "running" and not journal.is_abandoned:
            journal = self._read_again(journal, after=self.settings.tick / 2)
            if journal.is_abandoned:
                # After a long outage the record is old, and the build needs a moment to save it again.
                journal = self._read_again(journal, after=self.settings.lease)
            yield journal

    def _read_again(self, journal: Journal, *, after: float) -> Journal:
        """It waits out an outage as the build does. A Redis that is back but empty lacks it at first."""
        time.sleep(after)
        deadline = time.monotonic() + self._outage_seconds
        while True:
            try:
                return self.journal(self.journals.find(journal.build.id), journal)
            except FarmError as error:
                if time.monotonic() > deadline:
                    raise FarmError(str(error)) from error
            time.sleep(self.settings.tick / 2)

    def roster(self) -> Roster:
        rosters = list(
            self._ask_boards(lambda board: Roster(board.workers(), board.queues(), board.lost_workers()))
        )
        workers = sorted((w for roster in rosters for w in roster.workers), key=lambda w: w.name)
        queues = sorted((q for roster in rosters for q in roster.queues), key=lambda q: q.build)
        return Roster(workers, queues, [one for roster in rosters for one in roster.lost])

    def workers(self) -> list[WorkerInfo]:
        found = (worker for workers in self._ask_boards(lambda board: board.workers()) for worker in workers)
        return sorted(found, key=lambda worker: worker.name)

    def stored_usage(self, *, simulated: bool) -> StoredUsage:
        if simulated not in self._usage:
            self._usage[simulated] = StoredUsage(self._services.configured_store, simulated=simulated)
        return self._usage[simulated]

    def totals(self) -> dict[str, float]:
        """Only a farm has them."""
        return read_totals(self._services.board.client)

    def board_of(self, worker: str) -> "Board":
        found = self._ask_boards(lambda board: (board, board.workers()))
        boards = {known.name: board for board, workers in found for known in workers}
        if worker not in boards:
            hint = suggestion(worker, boards) or (" `farm workers` lists them." if boards else "")
            raise InputError(f"No worker {worker!r} is connected.{hint or ' ' + self.why_no_workers}")
        return boards[worker]

    @property
    def why_no_workers(self) -> str:
        if self.is_remote:
            return "Start one with `farm worker`."
        return "Without FARM_REDIS_URL, a worker exists only while a build is compiling."

    def _ask_boards(self, ask: Callable[["Board"], Answer]) -> Iterator[Answer]:
        if self.is_remote:
            yield ask(self._services.board)
            return
        for socket in filter(None, (build.socket for build in self.journals.running())):
            try:
                yield ask(self._embedded_board(socket))
            except FarmError:
                # The build has just ended, or belongs to another host that shares the store.
                continue

    def _embedded_board(self, socket: str) -> "Board":
        """With services of its own, so that the connection is not kept after the build has gone."""
        return Services(self.settings).board_at(f"unix://{socket}")
