"""What the commands that look at builds and workers share."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from farm.board.messages import WorkerInfo
from farm.cli.common.options import settings_from
from farm.errors import FarmError
from farm.journal import Journal
from farm.report.saved_journal import find_run
from farm.status import FarmStatus

if TYPE_CHECKING:
    from farm.board.board import Board

T = TypeVar("T")
POLL_SECONDS = 0.1
MAX_COMPLETIONS = 30


def farm_status(build: str | None = None, *, local: bool | None = None) -> FarmStatus:
    """With a `build`, it is that of this host if the build has run here although a farm is set."""
    status = FarmStatus(settings_from({"local": local}))
    return status if build is None else status.where_to_find(build)


def find_journal(status: FarmStatus, name: str) -> Journal:
    """A build's, or that of a nightly's run. Only a command takes a run's path, and needs no store for it."""
    run = find_run(status.settings.home, name)
    return (status.journal_of_run(run) if run else None) or status.find(name)


def poll(look: Callable[[], T], is_settled: Callable[[T], bool], seconds: float) -> T:
    """The first sight that is settled, or else the last before the time is up."""
    deadline = time.monotonic() + seconds
    while not is_settled(sight := look()) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    return sight


def watch_worker(
    status: FarmStatus, board: "Board", name: str, has_obeyed: Callable[[WorkerInfo], bool]
) -> WorkerInfo | None:
    """A worker hears an order at its next heartbeat, and any live one has several within a lease."""

    def look() -> WorkerInfo | None:
        return next((worker for worker in board.workers() if worker.name == name), None)

    return poll(look, lambda info: info is None or has_obeyed(info), status.settings.lease)


def _completing(names: Callable[[FarmStatus], list[str]]) -> Callable[[Any, Any, str], list[str]]:
    def complete(_context: Any, _parameter: Any, typed: str) -> list[str]:
        try:
            return [name for name in names(farm_status()) if name.startswith(typed)][:MAX_COMPLETIONS]
        except FarmError:
            return []

    return complete


complete_build = _completing(lambda status: ["last", "mine", *status.journals.ids()])
build_argument = click.argument("build", shell_complete=complete_build)
worker_argument = click.argument(
    "worker", shell_complete=_completing(lambda status: [worker.name for worker in status.workers()])
)
