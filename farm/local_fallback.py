"""Decides, before a build starts, whether `local_fallback` moves it from its farm to this host."""

from collections.abc import Iterable, Sequence
from typing import Literal

from farm.action import without_host_headers
from farm.board.messages import WorkerInfo
from farm.cann.compiler.toolkit import is_simulated, named_by
from farm.services import Services
from farm.settings import Settings
from farm.system.retrying import Unavailable
from farm.toolkits import local_toolkit

# What the farm must have, from the least to the most. `wrap` cannot know which SOCs its command will use.
Needed = Literal["a worker", "the toolkit", "each SOC"]


def services_for_build(
    settings: Settings,
    socs: Sequence[str] = (),
    *,
    simulate: bool = False,
    toolkits: Iterable[str] = (),
    needs: Needed = "each SOC",
) -> Services:
    """The other arguments are those of `Services`."""
    why = ""
    if settings.local_fallback and settings.redis_url:
        local = settings.without_farm()
        try:
            workers = [one for one in Services(settings).board.workers() if not one.paused]
        except Unavailable as error:
            why = str(error)
        else:
            why = "" if settings.wait else _lack(settings, workers, socs, needs, simulate=simulate)
            # The farm may have it all in its cache.
            farms_store = settings.store or settings.redis_url
            local = local.model_copy(update={"cache_from": [farms_store, *local.cache_from]})
        settings = local if why else settings
    return Services(settings, socs, simulate=simulate, toolkits=toolkits, why_no_farm=why)


def _lack(
    settings: Settings, workers: Sequence[WorkerInfo], socs: Sequence[str], needs: Needed, *, simulate: bool
) -> str:
    if not workers or needs == "a worker":
        return "" if workers else "No worker of the farm takes work."
    own = local_toolkit(settings, simulate=simulate)[1]
    wanted = (not simulate and settings.toolkit) or (own and without_host_headers(own.id))

    def has_toolkit(worker: WorkerInfo) -> bool:
        offered = [toolkit for toolkit in worker.toolkits if is_simulated(toolkit) == simulate]
        return bool(named_by(wanted, offered) if wanted else offered)

    if not (able := list(filter(has_toolkit, workers))):
        return "No worker of the farm has its toolkit."
    served = {soc for worker in able for soc in worker.tagged("soc")}
    lacking = [soc for soc in socs if soc not in served] if needs == "each SOC" else []
    return f"No worker of the farm has its toolkit for {', '.join(lacking)}." if lacking else ""
