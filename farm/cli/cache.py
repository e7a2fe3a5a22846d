"""`farm cache`: shows, trims and copies the store."""

import json
import math
from typing import Any, get_args

import click

from farm.cli.common import options
from farm.cli.common.options import echo_json
from farm.cli.common.selection import preview_cache, select, services_for
from farm.errors import FarmError
from farm.services import Services
from farm.settings import kind_of, place_of
from farm.store.backend import UNFINISHED, Namespace
from farm.store.copying import copy_store
from farm.store.eviction import CACHE, JOURNALS, Swept, sweep, sweep_journals_beside
from farm.store.origin import read_origins, remove_made
from farm.store.store import Store
from farm.store.tiling_keys import StoredKeys
from farm.system.text import counted, listed, printable, size


@click.group("cache")
def command() -> None:
    """Show, trim or copy the cache.

    \b
    Example:
      farm cache stats
    """


@command.command("stats")
@options.as_json
def stats(as_json: bool) -> None:
    """Show where the store is and what it holds.

    \b
    Example:
      farm cache stats --json
    """
    services = Services(options.settings_from())
    backend, limit = services.store.backend, services.settings.size_limit
    listings = {
        namespace: (
            services.records if namespace in (*JOURNALS, "marks") else services.store
        ).backend.entries(namespace)
        for namespace in get_args(Namespace)
    }
    everything = [entry for namespace in listings.values() for entry in namespace]
    used = sum(entry.size for entry in everything)
    unfinished = sum(entry.size for entry in everything if entry.key.endswith(UNFINISHED))
    entries = {
        name: [one for one in found if not one.key.endswith(UNFINISHED)] for name, found in listings.items()
    }
    counts = {
        "results": len(entries["results"]),
        "tiling_keys": len(entries["keys"]),
        "files": len(entries["blobs"]),
        "builds": len(entries["builds"]),
    }
    if as_json:
        echo_json(
            {
                "store": backend.address,
                "bytes": used,
                "unfinished_bytes": unfinished,
                "limit": limit,
                **counts,
            }
        )
        return
    click.echo(f"{backend.address}: {size(used)}" + ("" if limit is None else f" of {size(limit)}"))
    click.echo(", ".join(counted(number, noun[:-1].replace("_", " ")) for noun, number in counts.items()))
    if unfinished:
        click.echo(f"{size(unfinished)} of that is unfinished uploads. A sweep removes any that has stalled.")


@command.command("gc")
@click.option("--limit", "store_limit", metavar="SIZE", help="Such as 5GiB. [store_limit, or bucket_limit]")
@options.as_json
def gc(**flags: Any) -> None:
    """Remove what was least recently used until the store is within its limit. Builds also do this.

    \b
    Example:
      farm cache gc --limit 5GiB
    """
    services = Services(settings := options.settings_from(flags))
    limit = settings.store_limit if flags["store_limit"] else settings.size_limit
    sweep_journals_beside(services.store, services.records)
    swept = sweep(services.store, services.records, math.inf if limit is None else limit)
    _report(swept, swept.remaining if limit is None else limit, flags)


@command.command("copy")
@click.argument("source", metavar="FROM")
@click.argument("target", metavar="TO")
@options.as_json
def copy(source: str, target: str, as_json: bool) -> None:
    """Copy what the store TO lacks from the store FROM. Each is a folder, a Redis URL or s3://BUCKET/PREFIX.

    \b
    Example:
      farm cache copy redis://build-01:6379/0 s3://cache/farm
    """
    if not (source and target) or place_of(source) == place_of(target):
        raise click.UsageError("FROM and TO must name two different stores.")
    services = Services(options.settings_from())
    old, new = services.backend_at(place_of(source), is_only_read=True), services.backend_at(place_of(target))
    old.check_exists()
    done = copy_store(old, Store(new), with_journals="bucket" not in map(kind_of, (source, target)))
    had = f", which had {done.already_there:,}" if done.already_there else ""
    corrupt = f" Left out as corrupt: {done.corrupt:,}." if done.corrupt else ""
    said = f"Copied {done.copied:,} entries ({size(done.bytes)}) to {new.address}{had}.{corrupt}"
    if done.missed:
        raise FarmError(
            f"{said} But {done.missed:,} more left {old.address} meanwhile, or could not be read. "
            "Check that store, and run this again."
        )
    click.echo(json.dumps(done._asdict()) if as_json else said)


@command.command("evict")
@click.option("--all", "everything", is_flag=True, help="Every result, tiling key and file, of every tree.")
@click.option("--worker", metavar="NAME", help="All that this worker has had a part in, of every tree.")
@options.selection
@options.allow_stale
@options.toolkit
@options.debugging
@options.as_json
def evict(everything: bool, worker: str | None, **flags: Any) -> None:
    """Forget the results and tiling keys of a tree's operators, so that the next build compiles them.

    \b
    Example:
      farm cache evict MatMulV3 --tree ops-nn
      farm cache evict --worker build-07
    """
    selecting = ("operators", "ops", "soc", "tree", "exclude", "kernels", "dtype", "changed")
    if everything + bool(worker) + any(flags[name] for name in selecting) != 1:
        raise click.UsageError("Say what to evict: either operators, --soc or --tree; or --worker; or --all.")
    settings = options.settings_from(flags).model_copy(update={"cache_from": []})
    if everything:
        services = Services(settings)
        _report(sweep(services.store, services.records, 0, CACHE), None, flags)
        return
    if worker:
        _evict_made_by(Services(settings).store, worker, flags)
        return
    selection, selected = select(flags, settings)
    services = services_for(selected.plans, flags, settings)
    kernels = preview_cache(services, selection, selected, flags)
    cached = [kernel.action for kernel in kernels if kernel.action and kernel.result]
    services.store.delete_results(cached)
    keys = StoredKeys(services.store).remove_those_of(kernel.action for kernel in kernels if kernel.action)
    said = f"Evicted {counted(len(cached), 'kernel')}" + (
        f" and {counted(keys, 'tiling key')}." if keys else "."
    )
    click.echo(json.dumps({"removed": len(cached), "tiling_keys": keys}) if flags["as_json"] else said)


def _evict_made_by(store: Store, worker: str, flags: options.Flags) -> None:
    everything = read_origins(store)
    known = sorted(everything.workers - {""})
    # What has no name may be this worker's too. But a misspelled name must remove nothing.
    made = everything.by(worker, "") if worker in known else everything.by()
    remove_made(store, made)
    said = f"Evicted {counted(len(made.results), 'result')} and {counted(len(made.keys), 'tiling key')}."
    if unknown := made.entries - made.by(worker).entries:
        said += f" That includes {unknown:,} for which an earlier release did not keep every worker's name."
    if worker not in known:
        warning = f"warning: nothing in the cache names the worker {worker!r}."
        warning += f" It names {listed(known)}." if known else ""
        warning += " Some entries name no worker, and only --all removes those." * ("" in everything.workers)
        click.echo(printable(warning), err=True)
    figures = {"removed": len(made.results), "tiling_keys": len(made.keys)}
    click.echo(json.dumps(figures) if flags["as_json"] else said)


def _report(swept: Swept, limit: int | None, flags: options.Flags) -> None:
    if flags["as_json"]:
        click.echo(json.dumps(swept._asdict()))
        return
    click.echo(f"Freed {size(swept.freed)}.")
    if swept.remaining > (limit or 0):
        click.echo(f"{size(swept.remaining)} stays, since running builds may need it.")
