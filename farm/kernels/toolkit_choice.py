"""Chooses the toolkit that a build, a tree of a night or a job will use."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from farm.board.messages import WorkerInfo, describe_workers
from farm.cann.compiler.toolkit import Toolkit, is_simulated, named_by, without_host_headers
from farm.cann.inputs.toolkit_includes import ToolkitIncludes, toolkit_includes
from farm.coordinator.placement import FIRST_WAIT_SECONDS
from farm.errors import FarmError, InputError
from farm.services import Services
from farm.settings import Settings
from farm.toolkits import NO_COMPILER, listed_versions, local_toolkit, with_toolkit


class ToolkitChoice(NamedTuple):
    id: str
    # Where this host has a toolkit, if it has one, so that paths into it can be told from inputs.
    home: Path | None
    includes: ToolkitIncludes = ToolkitIncludes()


def choose_toolkit(
    services: Services, socs: Sequence[str], say: Callable[[str], None], wanted: str | None = None
) -> ToolkitChoice:
    """The toolkit that `wanted` or --toolkit names, else the submitter's, else the workers' only one."""
    settings = with_toolkit(services.settings, wanted)
    _, own = local_toolkit(settings, simulate=services.simulate)
    if own and own.simulated and not services.simulate:
        raise InputError(f"{own.compiler} is the simulated compiler. Pass --simulate, or take it off PATH.")
    if own and (services.simulate or not settings.toolkit or named_by(settings.toolkit, [own.id])):
        if services.is_remote and own.programs and not own.simulated and "+" not in (settings.toolkit or ""):
            # Without workers, the cache may still have all that the build needs.
            with contextlib.suppress(FarmError):
                return _workers_copy_of(own, services, socs, say)
        return ToolkitChoice(own.id, own.home, toolkit_includes(own))
    if not services.is_remote:
        raise _lacking(settings, own)
    return _offered(services, settings, socs, say)._replace(home=own.home if own else None)


def check_toolkit(services: Services) -> None:
    """Without workers, the lack of a compiler should show before minutes of preparing."""
    if not services.is_remote:
        choose_toolkit(services, services.socs, lambda _: None)


def most_offered(toolkits: Sequence[str], workers: Sequence[WorkerInfo]) -> str:
    """Of those that differ only in the hosts' headers. All submitters choose alike, and so share a cache."""
    slots = Counter[str]()
    for worker in workers:
        slots.update(dict.fromkeys(worker.toolkits, worker.slots))
    return max(sorted(toolkits), key=slots.__getitem__)


def _lacking(settings: Settings, own: Toolkit | None) -> FarmError:
    has = ", ".join(dict.fromkeys([*([own.id] if own else []), *listed_versions(settings).values()]))
    if not has:
        return FarmError(NO_COMPILER)
    if settings.toolkit:
        fix = "Source that toolkit, or list it in the setting `toolkits`."
        return InputError(f"The build asks for toolkit {settings.toolkit}, but this host has {has}. {fix}")
    return InputError(f"This host has several toolkits: {has}. Choose one with --toolkit.")


def _workers_copy_of(
    own: Toolkit, services: Services, socs: Sequence[str], say: Callable[[str], None]
) -> ToolkitChoice:
    """Their C++ headers may differ from this host's, which compiles nothing."""
    settings = with_toolkit(services.settings, without_host_headers(own.id))
    if not own.host_headers:
        settings = settings.model_copy(update={"wait": False, "worker_grace": 0})
    return _offered(services, settings, socs, say)._replace(home=own.home)


def _offered(
    services: Services, settings: Settings, socs: Sequence[str], say: Callable[[str], None]
) -> ToolkitChoice:
    deadline, told = time.monotonic() + min(FIRST_WAIT_SECONDS, settings.worker_grace), False
    while True:
        workers = services.board.workers()
        able = [w for w in workers if not w.paused and (not socs or set(socs) & set(w.tagged("soc")))]
        offered = sorted({one for worker in able for one in worker.toolkits if not is_simulated(one)})
        offered = named_by(settings.toolkit, offered) if settings.toolkit else offered
        if len(set(map(without_host_headers, offered))) > 1:
            raise InputError(
                f"The workers offer several toolkits: {', '.join(offered)}. Choose one with --toolkit. "
                + describe_workers(workers)
            )
        if offered:
            # A worker describes its toolkit just after it has announced it.
            if text := services.board.includes_of(chosen := most_offered(offered, able)):
                return ToolkitChoice(chosen, None, ToolkitIncludes.model_validate_json(text))
            deadline += settings.tick / 4
        wanted = f"toolkit {settings.toolkit}" if settings.toolkit else "a toolkit"
        if socs:
            wanted = f"soc {' or '.join(socs)} and {wanted}"
        if not settings.wait and time.monotonic() > deadline:
            simulate = any(is_simulated(one) for worker in workers for one in worker.toolkits)
            fix = "Start one, or pass --wait." + " To use the simulated ones, pass --simulate." * simulate
            raise FarmError(f"No worker has {wanted}. {fix} {describe_workers(workers)}")
        if settings.wait and not (told or offered):
            told = True
            say(f"Waiting for a worker with {wanted}. {describe_workers(workers)}")
        time.sleep(settings.tick / 2)
