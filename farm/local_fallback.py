"""Decides, before a build starts, whether `local_fallback` moves it from its farm to this host."""

from collections.abc import Iterable, Sequence

from farm.action import without_host_headers
from farm.board.messages import WorkerInfo
from farm.cann.compiler.toolkit import is_simulated, named_by
from farm.services import Services
from farm.settings import Settings
from farm.system.retrying import Unavailable
from farm.toolkits import local_toolkit


def services_for_build(
    settings: Settings,
    socs: Sequence[str] = (),
    *,
    simulate: bool = False,
    toolkits: Iterable[str] = (),
    needs_each_soc: bool = True,
) -> Services:
    """The arguments are those of `Services`. `wrap` names every SOC, since it cannot know which it needs."""
    why = ""
    if settings.local_fallback and settings.redis_url:
        local = settings.without_farm()
        try:
            workers = [one for one in Services(settings).board.workers() if not one.paused]
        except Unavailable as error:
            why = str(error)
        else:
            served = _socs_served(settings, workers, simulate=simulate) if socs else set()
            why = "" if settings.wait else _lack(workers, socs, served, needs_each_soc=needs_each_soc)
            # The farm may have it all in its cache.
            farms_store = settings.store or settings.redis_url
            local = local.model_copy(update={"cache_from": [farms_store, *local.cache_from]})
        settings = local if why else settings
    return Services(settings, socs, simulate=simulate, toolkits=toolkits, why_no_farm=why)


def _socs_served(settings: Settings, workers: Sequence[WorkerInfo], *, simulate: bool) -> set[str]:
    own = local_toolkit(settings, simulate=simulate)[1]
    wanted = (not simulate and settings.toolkit) or (own and without_host_headers(own.id))

    def has_toolkit(worker: WorkerInfo) -> bool:
        offered = [toolkit for toolkit in worker.toolkits if is_simulated(toolkit) == simulate]
        return bool(named_by(wanted, offered) if wanted else offered)

    return {soc for worker in filter(has_toolkit, workers) for soc in worker.tagged("soc")}


def _lack(
    workers: Sequence[WorkerInfo], socs: Sequence[str], served: set[str], *, needs_each_soc: bool
) -> str:
    if not workers:
        return "No worker of the farm takes work."
    if socs and not served:
        return "No worker of the farm has its toolkit."
    lacking = [soc for soc in socs if soc not in served] if needs_each_soc else []
    return f"No worker of the farm has its toolkit for {', '.join(lacking)}." if lacking else ""
