"""`farm cache evict`: makes cached results and tiling keys void, in the store and wherever else they lie."""

import contextlib
import json
from collections.abc import Iterable
from typing import Any

import click

from farm.cli.common import options
from farm.cli.common.selection import preview_cache, select, services_for
from farm.cli.common.sweeps import report_sweep
from farm.errors import InputError
from farm.services import Services
from farm.settings import Settings
from farm.store.evictions import EVERYTHING, subject_of, worker_subject
from farm.store.origin import Origin, read_origins, remove_loose
from farm.store.sweeping import CACHE, sweep
from farm.store.tiling_keys import keys_of
from farm.system.text import counted, listed, printable


@click.command("evict")
@click.option("--all", "everything", is_flag=True, help="Every result, tiling key and file, of every tree.")
@click.option("--worker", metavar="NAME", help="All that this worker has had a part in, of every tree.")
@options.selection
@options.allow_stale
@options.toolkit
@options.debugging
@options.yes
@options.as_json
def evict(everything: bool, worker: str | None, **flags: Any) -> None:
    """Forget the results and tiling keys of a tree's operators, so that the next build compiles them.

    That also holds for those in cache_from, and for whoever reads or copies this store. To only free
    space, use `farm cache gc`.

    \b
    Example:
      farm cache evict MatMulV3 --tree ops-nn
      farm cache evict --worker build-07
    """
    selecting = ("operators", "ops", "soc", "tree", "exclude", "kernels", "dtype", "changed")
    if everything + bool(worker) + any(flags[name] for name in selecting) != 1:
        raise click.UsageError("Say what to evict: either operators, --soc or --tree; or --worker; or --all.")
    settings = options.settings_from(flags)
    if everything:
        _evict_all(Services(settings), flags)
    elif worker:
        _evict_made_by(Services(settings), worker, flags)
    else:
        _evict_selected(settings, flags)


def _mark(services: Services, subjects: Iterable[str], made_at: Iterable[float] = ()) -> None:
    evictions = services.caches.evictions
    evictions.add(subjects, max(made_at, default=0))
    if services.bucket:
        services.configured_store.add_evictions(evictions.recorded)


def _evict_all(services: Services, flags: options.Flags) -> None:
    if services.settings.store_is_shared:
        address = services.configured_store.backend.address
        options.confirm(f"Others may use the cache in {address}. Evict all of it?", yes=flags["yes"])
    # Sweeping comes first, since a full disk has no room for the mark.
    if services.bucket:
        sweep(services.tier, services.records, lambda _: 0, CACHE)
    swept = sweep(services.configured_store, services.records, lambda _: 0, CACHE)
    _mark(services, [EVERYTHING])
    report_sweep(swept, 0, flags)


def _evict_selected(settings: Settings, flags: options.Flags) -> None:
    selection, selected = select(flags, settings)
    services = services_for(selected.plans, flags, settings)
    kernels, actions = preview_cache(services, selection, selected, flags), []
    for kernel in kernels:
        # A mark does not depend on the sources, so it also serves for a kernel whose copies are stale.
        with contextlib.suppress(InputError):
            actions.append(kernel.action or kernel.step.action())
    results = [kernel.result for kernel in kernels if kernel.result]
    _mark(services, map(subject_of, actions), (result.made_at for result in results))
    keys: set[str] = set()
    for store in {services.tier, services.carrier}:
        store.delete_results(kernel.action for kernel in kernels if kernel.action and kernel.result)
        store.backend.remove("keys", own := keys_of(store, actions))
        keys.update(own)
    # Those in packs and in other stores are known only through their results.
    count = max(len(keys), sum(result.tiling_keys.total for result in results if result.tiling_keys))
    said = f"Evicted {counted(len(results), 'kernel')}" + (
        f" and {counted(count, 'tiling key')}." if count else "."
    )
    click.echo(json.dumps({"removed": len(results), "tiling_keys": count}) if flags["as_json"] else said)


def _evict_made_by(services: Services, worker: str, flags: options.Flags) -> None:
    origins = read_origins(store := services.configured_store, services.settings.home)
    named = set[str]().union(*(one.workers for one in origins))
    # What has no name may be this worker's too. But a misspelled name must remove nothing.
    workers = {worker, ""} if worker in named else {worker}
    made = [one for one in origins if one.workers & workers]
    _mark(services, map(worker_subject, workers), (one.made_at for one in made))
    remove_loose(store, made)
    results, keys = _count(made, "results"), _count(made, "keys")
    said = f"Evicted {counted(results, 'result')} and {counted(keys, 'tiling key')}."
    if unknown := len({one.name for one in made if worker not in one.workers}):
        said += f" That includes {unknown:,} for which an earlier release did not keep every worker's name."
    if worker not in named:
        warning = f"warning: nothing in the cache names the worker {worker!r}."
        warning += f" It names {listed(known)}." if (known := sorted(named - {""})) else ""
        warning += " Some entries name no worker, and only --all removes those." * ("" in named)
        click.echo(printable(warning), err=True)
    click.echo(json.dumps({"removed": results, "tiling_keys": keys}) if flags["as_json"] else said)


def _count(origins: Iterable[Origin], namespace: str) -> int:
    return len({one.name for one in origins if one.namespace == namespace})
