"""Finds this host's toolkit, and chooses the one toolkit that a build will use."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from farm.board.messages import WorkerInfo, describe_workers
from farm.cann.compiler.toolkit import is_simulated
from farm.coordinator.placement import FIRST_WAIT_SECONDS
from farm.errors import FarmError, InputError
from farm.services import NO_COMPILER, Services, local_toolkit

SHORTEST_FINGERPRINT = 4


class ToolkitChoice(NamedTuple):
    id: str
    # Where this host has a toolkit, if it has one, so that paths into it can be told from inputs.
    home: Path | None


def choose_toolkit(services: Services, socs: Sequence[str], say: Callable[[str], None]) -> ToolkitChoice:
    """The toolkit that --toolkit names, else the submitter's, else the only one that the workers offer."""
    wanted = services.settings.toolkit
    _, own = local_toolkit(services.settings, simulate=services.simulate)
    if own and own.simulated and not services.simulate:
        raise InputError(f"{own.compiler} is the simulated compiler. Pass --simulate, or take it off PATH.")
    if own and (services.simulate or not wanted or _names(wanted, own.id)):
        return ToolkitChoice(own.id, own.home)
    if not services.is_remote:
        if own:
            raise InputError(f"--toolkit asks for {wanted}, but this host has {own.id}. Source that toolkit.")
        raise FarmError(NO_COMPILER)
    return ToolkitChoice(_offered_toolkit(services, socs, say), own.home if own else None)


def check_toolkit(services: Services) -> None:
    """Without workers, the lack of a compiler should show before minutes of preparing."""
    if not services.is_remote:
        choose_toolkit(services, services.socs, lambda _: None)


def _offered_toolkit(services: Services, socs: Sequence[str], say: Callable[[str], None]) -> str:
    settings, told = services.settings, False
    deadline = time.monotonic() + min(FIRST_WAIT_SECONDS, settings.worker_grace)
    while True:
        workers = services.board.workers()
        offered = sorted({toolkit for w in workers for toolkit in _offers(w, socs, settings.toolkit)})
        if len(offered) == 1:
            return offered[0]
        if offered:
            raise InputError(
                f"The workers offer several toolkits: {', '.join(offered)}. Choose one with --toolkit. "
                + describe_workers(workers)
            )
        wanted = f"toolkit {settings.toolkit}" if settings.toolkit else "a toolkit"
        if socs:
            wanted = f"soc {' or '.join(socs)} and {wanted}"
        if not settings.wait and time.monotonic() > deadline:
            simulate = any(is_simulated(one) for worker in workers for one in worker.tagged("toolkit"))
            fix = "Start one, or pass --wait." + " To use the simulated ones, pass --simulate." * simulate
            raise FarmError(f"No worker has {wanted}. {fix} {describe_workers(workers)}")
        if settings.wait and not told:
            told = True
            say(f"Waiting for a worker with {wanted}. {describe_workers(workers)}")
        time.sleep(settings.tick / 2)


def _offers(worker: WorkerInfo, socs: Sequence[str], wanted: str | None) -> list[str]:
    if not worker.takes_work or (socs and set(socs).isdisjoint(worker.tagged("soc"))):
        return []
    real = [toolkit for toolkit in worker.tagged("toolkit") if not is_simulated(toolkit)]
    return [one for one in real if not wanted or _names(wanted, one)]


def _names(wanted: str, toolkit: str) -> bool:
    """A toolkit is named by its version, or by its id or fingerprint, which may be cut short."""
    version, _, fingerprint = toolkit.rpartition("-")
    start = wanted.removeprefix(f"{version}-")
    # Without the minimum, a version such as 8 could be taken for the start of a fingerprint.
    return wanted == version or (len(start) >= SHORTEST_FINGERPRINT and fingerprint.startswith(start))
