"""Looks at a farm, or at the embedded builds of this host, without starting or waiting for anything."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from farm.board.messages import QueueInfo, WorkerInfo
from farm.errors import FarmError, InputError, suggestion
from farm.journal import BuildRecord, Journal
from farm.report.tables import BUILD_WORDS, describe_counts
from farm.services import Services
from farm.settings import Settings

if TYPE_CHECKING:
    from farm.board.board import Board


class Roster(NamedTuple):
    workers: list[WorkerInfo]
    queues: list[QueueInfo]


class FarmStatus:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings.model_copy(update={"redis_grace": 0})
        self._services = Services(self.settings)
        self.is_remote = self._services.is_remote
        self.store = self._services.store
        self.journals = self._services.journals

    def builds(self, limit: int) -> list[BuildRecord]:
        """All that are running, then the newest of the rest."""
        running = {build.id: build for build in reversed(self.journals.running())}
        return [*running.values(), *(b for b in self.journals.recent(limit) if b.id not in running)]

    def journal(self, build: BuildRecord, earlier: Journal | None = None) -> Journal:
        journal = self.journals.read(build, earlier)
        # A build that ended meanwhile has taken its segments away.
        if build.state == "running" and (latest := self.journals.find(build.id)).state != "running":
            return self.journal(latest)
        if build.counts and not journal.steps:
            raise InputError(
                f"The steps of build {build.id} have left the store, which keeps within store_limit. "
                f"Its state was {BUILD_WORDS[build.current_state]}: {describe_counts(build.counts)}."
            )
        return journal

    def roster(self) -> Roster:
        rosters = [roster for _, roster in self._boards()]
        workers = sorted((w for roster in rosters for w in roster.workers), key=lambda w: w.name)
        return Roster(workers, sorted((q for r in rosters for q in r.queues), key=lambda q: q.build))

    def board_of(self, worker: str) -> "Board":
        boards = {known.name: board for board, roster in self._boards() for known in roster.workers}
        if worker not in boards:
            hint = suggestion(worker, boards) or (" `farm workers` lists them." if boards else "")
            raise InputError(f"No worker {worker!r} is connected.{hint or ' ' + self.why_no_workers}")
        return boards[worker]

    @property
    def why_no_workers(self) -> str:
        if self.is_remote:
            return "Start one with `farm worker`."
        return "Without FARM_REDIS_URL, a worker exists only while a build is compiling."

    def _boards(self) -> Iterator[tuple["Board", Roster]]:
        if self.is_remote:
            yield _with_roster(self._services.board)
            return
        for socket in filter(None, (build.socket for build in self.journals.running())):
            try:
                # Services of its own, so that the connection is not kept after the build has gone.
                yield _with_roster(Services(self.settings).board_at(f"unix://{socket}"))
            except FarmError:
                # The build has just ended, or belongs to another host that shares the store.
                continue


def _with_roster(board: "Board") -> tuple["Board", Roster]:
    return board, Roster(board.workers(), board.queues())
