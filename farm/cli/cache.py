"""`farm cache`: shows and trims the store."""

import json
from typing import Any, get_args

import click

from farm.cann.key_actions import key_group
from farm.cli.common import options
from farm.cli.common.options import echo_json
from farm.cli.common.selection import preview_cache, selected_plans, services_for
from farm.services import Services
from farm.store.backend import Namespace
from farm.store.eviction import Swept, sweep
from farm.store.tiling_keys import delete_key_groups
from farm.system.text import counted, size


@click.group("cache")
def command() -> None:
    """Show or trim the cache.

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
    backend, limit = services.store.backend, int(services.settings.store_limit)
    entries = {namespace: backend.entries(namespace) for namespace in get_args(Namespace)}
    used = sum(entry.size for namespace in entries.values() for entry in namespace)
    counts = {
        "results": len(entries["results"]),
        "tiling_keys": len(entries["keys"]),
        "files": len(entries["blobs"]),
        "builds": len(entries["builds"]),
    }
    if as_json:
        echo_json({"store": backend.address, "bytes": used, "limit": limit, **counts})
        return
    click.echo(f"{backend.address}: {size(used)} of {size(limit)}")
    click.echo(", ".join(counted(number, noun[:-1].replace("_", " ")) for noun, number in counts.items()))


@command.command("gc")
@click.option("--limit", "store_limit", metavar="SIZE", help="Such as 5GiB. [the setting store_limit]")
@options.as_json
def gc(**flags: Any) -> None:
    """Remove what was least recently used until the store is within its limit. Builds also do this.

    \b
    Example:
      farm cache gc --limit 5GiB
    """
    settings = options.settings_from(flags)
    _report(sweep(Services(settings).store, settings.store_limit), settings.store_limit, flags)


@command.command("evict")
@click.argument("operators", metavar="[OP]...", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Every result, tiling key and file, of every tree.")
@options.selection
@options.allow_stale
@options.toolkit
@options.debugging
@options.as_json
def evict(operators: tuple[str, ...], everything: bool, **flags: Any) -> None:
    """Forget the results and tiling keys of a tree's operators, so that the next build compiles them.

    \b
    Example:
      farm cache evict MatMulV3 --tree ops-nn
    """
    flags["ops"] += options.split_words(operators)
    if everything == any(flags[name] for name in ("ops", "soc", "tree")):
        raise click.UsageError("Say what to evict: either operators, --soc or --tree; or --all.")
    settings = options.settings_from(flags)
    if everything:
        _report(sweep(Services(settings).store, 0, ("keys", "results", "blobs")), None, flags)
        return
    plans = selected_plans(flags, settings)
    services = services_for(plans, flags, settings)
    kernels = preview_cache(services, plans, flags)
    cached = [kernel.action for kernel in kernels if kernel.result]
    services.store.delete_results(cached)
    keys = delete_key_groups(services.store, {key_group(kernel.action) for kernel in kernels})
    said = f"Evicted {counted(len(cached), 'kernel')}" + (
        f" and {counted(keys, 'tiling key')}." if keys else "."
    )
    click.echo(json.dumps({"removed": len(cached), "tiling_keys": keys}) if flags["as_json"] else said)


def _report(swept: Swept, limit: int | None, flags: options.Flags) -> None:
    if flags["as_json"]:
        click.echo(json.dumps(swept._asdict()))
        return
    click.echo(f"Freed {size(swept.freed)}.")
    if swept.remaining > (limit or 0):
        click.echo(f"{size(swept.remaining)} stays, since running builds may need it.")
