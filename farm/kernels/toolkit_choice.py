"""Chooses the toolkit that a build, a tree of a night or a job will use."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from farm.action import without_host_headers
from farm.board.messages import CANN_LABEL, Needs, WorkerInfo, describe_workers
from farm.cann.compiler.toolkit import Toolkit, is_simulated, named_by
from farm.cann.inputs.toolkit_includes import ToolkitIncludes, toolkit_includes
from farm.coordinator.placement import FIRST_WAIT_SECONDS
from farm.coordinator.wait_reasons import wait_for_worker
from farm.errors import LOCAL_ADVICE, FarmError, InputError
from farm.journal import Wait
from farm.services import Services
from farm.settings import Settings
from farm.system.retrying import Unavailable
from farm.toolkits import NO_COMPILER, listed_versions, local_toolkit, with_toolkit
from farm.waits import waiting


class _NoWorker(FarmError):
    pass


class ToolkitChoice(NamedTuple):
    id: str
    # Where this host has a toolkit, if it has one, so that paths into it can be told from inputs.
    home: Path | None
    includes: ToolkitIncludes = ToolkitIncludes()
    # The workers of each SOC may have other C++ headers, and so another id for the same toolkit.
    ids_by_soc: Mapping[str, str] = {}

    def id_for(self, soc: str) -> str:
        return self.ids_by_soc.get(soc, self.id)


def choose_toolkit(
    services: Services, socs: Sequence[str], say: Callable[[str], None], wanted: str | None = None
) -> ToolkitChoice:
    """The toolkit that `wanted` or --toolkit names, else the submitter's, else the workers' only one."""
    settings = with_toolkit(services.settings, wanted)
    _, own = local_toolkit(settings, simulate=services.simulate)
    if own and own.simulated and not services.simulate:
        raise InputError(f"{own.compiler} is the simulated compiler. Pass --simulate, or take it off PATH.")
    if not (own and (services.simulate or not settings.toolkit or named_by(settings.toolkit, [own.id]))):
        if not services.is_remote:
            raise _lacking(settings, own)
        with waiting(say) as announce:
            offered = _offered(services, socs, announce, settings.toolkit)
        return offered._replace(home=own.home if own else None)
    names_headers = settings.toolkit and settings.toolkit != without_host_headers(settings.toolkit)
    if services.is_remote and own.programs and not own.simulated and not names_headers:
        # This host compiles nothing, so the workers' headers count. With no worker, the cache may suffice.
        with contextlib.suppress(_NoWorker, Unavailable), waiting(say) as announce:
            name = without_host_headers(own.id)
            waits = bool(own.host_headers) or (settings.wait and not settings.ignore_host_headers)
            return _offered(services, socs, announce, name, own.arch, waits=waits)._replace(home=own.home)
    return ToolkitChoice(own.id, own.home, toolkit_includes(own))


def check_toolkit(services: Services) -> None:
    """Without workers, the lack of a compiler should show before minutes of preparing."""
    if not services.is_remote:
        choose_toolkit(services, services.socs, lambda _: None)


def with_most_slots(toolkits: Sequence[str], workers: Sequence[WorkerInfo]) -> str | None:
    """The id that these workers serve best, if they serve any. So all submitters share a cache."""

    def slots(toolkit: str) -> tuple[int, int]:
        serving = [worker for worker in workers if toolkit in worker.toolkits]
        sound = [worker for worker in serving if not (worker.paused or toolkit in worker.quarantines)]
        return sum(worker.slots for worker in sound), sum(worker.slots for worker in serving)

    return max((one for one in sorted(toolkits) if any(slots(one))), key=slots, default=None)


def _lacking(settings: Settings, own: Toolkit | None) -> FarmError:
    has = ", ".join(dict.fromkeys([*([own.id] if own else []), *listed_versions(settings).values()]))
    if not has:
        return FarmError(NO_COMPILER)
    if settings.toolkit:
        fix = "Source that toolkit, or list it in the setting `toolkits`."
        return InputError(f"The build asks for toolkit {settings.toolkit}, but this host has {has}. {fix}")
    return InputError(f"This host has several toolkits: {has}. Choose one with --toolkit.")


def _offered(
    services: Services,
    socs: Sequence[str],
    announce: Callable[[Wait], None],
    name: str | None,
    arch: str = "",
    *,
    waits: bool = True,
) -> ToolkitChoice:
    """The workers' toolkit of that name, or their only one. `arch` is the toolkit's, if that is known."""
    settings, began = services.settings, time.monotonic()
    deadline = began + (min(FIRST_WAIT_SECONDS, settings.worker_grace) if waits else 0)
    waits_for_ever = waits and settings.wait
    wanted = (f"soc {' or '.join(socs)} and " if socs else "") + (f"toolkit {name}" if name else "a toolkit")
    while True:
        workers = services.board.workers()
        of_socs = [worker for worker in workers if not socs or set(socs) & set(worker.tagged("soc"))]
        # Paused workers still tell under which id the cache has their results.
        able = [w for w in of_socs if not w.paused or name in set(map(without_host_headers, w.toolkits))]
        offered = sorted({one for worker in able for one in worker.toolkits if not is_simulated(one)})
        offered = named_by(name, offered) if name else offered
        if len(set(map(without_host_headers, offered))) > 1:
            raise InputError(
                f"The workers offer several toolkits: {', '.join(offered)}. Choose one with --toolkit. "
                + describe_workers(workers)
            )
        if chosen := with_most_slots(offered, able):
            # A worker describes its toolkit just after it has announced it.
            if text := services.board.includes_of(chosen):
                of_soc = {soc: [worker for worker in able if soc in worker.tagged("soc")] for soc in socs}
                ids = {soc: with_most_slots(offered, of_soc[soc]) or chosen for soc in socs}
                return ToolkitChoice(chosen, None, ToolkitIncludes.model_validate_json(text), ids)
            deadline = max(deadline, began + FIRST_WAIT_SECONDS)
        if not waits_for_ever and time.monotonic() > deadline:
            if chosen:
                raise FarmError(f"The workers have not described toolkit {chosen}. Read their logs.")
            simulate = any(is_simulated(one) for worker in workers for one in worker.toolkits)
            fix = (
                f"Start one, or pass --wait. {LOCAL_ADVICE}"
                + " To use the simulated ones, pass --simulate." * simulate
            )
            raise _NoWorker(f"No worker has {wanted}. {fix} {describe_workers(workers)}")
        if waits_for_ever and not chosen:
            paused = [w for w in of_socs if w.paused and (named_by(name, w.toolkits) if name else w.toolkits)]
            announce(wait_for_worker(services, wanted, next(iter(socs), None), workers, paused))
        if not chosen:
            services.board.await_worker(_needs_of(socs, name), arch)
        time.sleep(settings.tick / 2)


def _needs_of(socs: Sequence[str], toolkit: str | None) -> list[Needs]:
    tags = (f"toolkit:{toolkit}",) if toolkit else ()
    compiles = [Needs(kind="compile", tags=(f"soc:{soc}", *tags)) for soc in socs]
    return compiles or [Needs(kind="job", tags=(CANN_LABEL, *tags))]
