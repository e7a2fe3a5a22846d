"""`farm cache`: shows, trims and copies the store."""

import dataclasses
import json
from typing import Any, get_args

import click
from pydantic import ByteSize, SecretStr, TypeAdapter, ValidationError

from farm.cli.common import options
from farm.cli.common.options import echo_json
from farm.cli.common.sweeps import report_sweep
from farm.cli.evict import evict
from farm.errors import FarmError, InputError
from farm.report.tables import moment
from farm.services import Services
from farm.settings import NOT_A_STORE, is_broken_url, place_of
from farm.store.backend import UNFINISHED, Namespace
from farm.store.copying import StoreCopy
from farm.store.evictions import EVERYTHING
from farm.store.packs import PACK_NAMESPACES, PACKED_NAMESPACES
from farm.store.reader import StoreReader
from farm.store.store import Store
from farm.store_limit import SavedLimit, limit_of, save_limit
from farm.system.text import counted, printable, size
from farm.upkeep import sweep_beside_bucket, sweep_configured_store, sweep_to_its_limit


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
    store, wanted = services.configured_store, services.settings.wanted_limit
    backend = store.backend
    listings = {namespace: backend.entries(namespace) for namespace in get_args(Namespace)}
    everything = [entry for namespace in listings.values() for entry in namespace]
    used = sum(entry.size for entry in everything)
    unfinished = sum(entry.size for entry in everything if entry.key.endswith(UNFINISHED))
    limit = agreed.size if (agreed := limit_of(store, wanted, used)) else None
    entries = {
        name: [one for one in found if not one.key.endswith(UNFINISHED)] for name, found in listings.items()
    }
    counts = {
        "results": len(entries["results"]),
        "tiling_keys": len(entries["keys"]),
        "files": len(entries["blobs"]),
        "builds": len({one.key for one in entries["builds"]}.union(services.journals.ids())),
        "packs": sum(len(entries[namespace]) for namespace in PACK_NAMESPACES),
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
    packs = counts.pop("packs")
    loose = ", ".join(counted(number, noun[:-1].replace("_", " ")) for noun, number in counts.items())
    click.echo(
        f"{counted(packs, 'pack')}, each with many entries. Outside of them: {loose}" if packs else loose
    )
    if unfinished:
        click.echo(f"{size(unfinished)} of that is unfinished uploads. A sweep removes any that has stalled.")


@command.command("gc")
@click.option(
    "--limit", "store_limit", metavar="SIZE", help="Such as 5GiB, for this once. [the store's limit]"
)
@options.yes
@options.as_json
def gc(**flags: Any) -> None:
    """Remove what was least recently used until the store is within its limit. Builds also do this.

    \b
    Example:
      farm cache gc --limit 5GiB
    """
    services = Services(settings := options.settings_from(flags))
    store = services.configured_store
    if flags["store_limit"]:
        _confirm_shrinking(services, settings.store_limit, yes=flags["yes"])
    sweep_beside_bucket(services)
    if flags["store_limit"]:
        limit: float = settings.store_limit
        swept = sweep_configured_store(services, lambda _: limit)
    else:
        swept, limit = sweep_to_its_limit(
            services, lambda text: click.echo(f"warning: {printable(text)}", err=True)
        )
    store.repaired_evictions()
    if (bucket := services.bucket) and not any(map(store.names, PACKED_NAMESPACES)):
        bucket.set_loose_entries(has_some=False)
    report_sweep(swept, limit, flags)


@command.command("limit")
@click.argument("given", metavar="SIZE")
@options.yes
def set_limit(given: str, yes: bool) -> None:
    """Give a shared store a size limit of its own, which then holds whatever its users' settings say.

    \b
    Example:
      farm cache limit 500GiB
    """
    try:
        limit = TypeAdapter(ByteSize).validate_python(given)
    except ValidationError:
        raise click.UsageError("SIZE must be a number of bytes, or such as 500GiB.") from None
    services = Services(settings := options.settings_from())
    address = services.configured_store.backend.address
    if not settings.store_is_shared:
        raise InputError(f"{address} is this user's own store. Set store_limit for it.")
    _confirm_shrinking(services, limit, yes=yes)
    save_limit(services.configured_store, SavedLimit(size=limit, is_fixed=True))
    click.echo(f"Builds will keep {address} within {size(limit)}.")


def _confirm_shrinking(services: Services, limit: int, *, yes: bool) -> None:
    # Listing a large store takes a while.
    if services.settings.store_is_shared and options.will_ask(yes=yes):
        backend = services.configured_store.backend
        used = sum(entry.size for namespace in get_args(Namespace) for entry in backend.entries(namespace))
        if used > limit:
            question = f"Cut it from {size(used)} to {size(limit)}?"
            options.confirm(f"Others may use the cache in {backend.address}. {question}", yes=yes)


@command.command("copy")
@click.argument("source", metavar="FROM")
@click.argument("target", metavar="TO")
@click.option(
    "--evict-older", is_flag=True, help="Let an `evict --all` of FROM hold for a TO that is no mirror."
)
@options.as_json
def copy(source: str, target: str, evict_older: bool, as_json: bool) -> None:
    """Copy what the store TO lacks from the store FROM. Each is a folder, a Redis URL or s3://BUCKET/PREFIX.

    \b
    Example:
      farm cache copy redis://build-01:6379/0 s3://cache/farm
    """
    if not (source and target) or place_of(source) == place_of(target):
        raise click.UsageError("FROM and TO must name two different stores.")
    for name, place in {"FROM": source, "TO": target}.items():
        if is_broken_url(place):
            raise InputError(f"{name} {NOT_A_STORE}.")
    settings = options.settings_from()
    old = Services(settings).backend_at(place_of(source), only_reads=True)
    old.check_exists()
    services = Services(settings.model_copy(update={"store": SecretStr(target)}))
    new = services.configured_store.backend
    if not evict_older:
        _check_eviction_of_all(Store(old), services.configured_store)
    done = StoreCopy(old, services.bucket_writer or services.configured_store, settings.home).run()
    had = f", which had {done.already_there:,}" if done.already_there else ""
    corrupt = f" Left out as corrupt: {done.corrupt:,}." if done.corrupt else ""
    said = f"Copied {done.copied:,} entries ({size(done.bytes)}) to {new.address}{had}.{corrupt}"
    if done.missed:
        raise FarmError(
            f"{said} But {done.missed:,} more left {old.address} meanwhile, or could not be read. "
            "Check that store, and run this again."
        )
    click.echo(json.dumps(dataclasses.asdict(done)) if as_json else said)


def _check_eviction_of_all(source: Store, target: Store) -> None:
    """It is meant for a mirror. A store that has only builds of its own would lose its cache by accident."""
    at = StoreReader(source.backend).evictions().times.get(EVERYTHING, 0)
    if at <= target.repaired_evictions().times.get(EVERYTHING, 0):
        return
    if (builds := set(target.names("builds"))) and builds.isdisjoint(source.names("builds")):
        raise InputError(
            f"All of {source.backend.address} was evicted at {moment(at)}, so a copy would void all older "
            f"entries of {target.backend.address}. Pass --evict-older if you want that."
        )


command.add_command(evict)
