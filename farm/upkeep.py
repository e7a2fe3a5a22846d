"""Keeps a store, its local tier and its journals within their limits."""

import contextlib
import json
import math
import os
import time
from collections.abc import Callable
from pathlib import Path

from farm.errors import FarmError
from farm.services import Services
from farm.settings import WantedLimit
from farm.stats.stored import StoredUsage
from farm.store.directory import DirectoryBackend
from farm.store.store import Store
from farm.store.sweeping import CACHE, JOURNALS, Swept, sweep
from farm.store_limit import has_limit, limit_of, save_limit, saved_limit
from farm.system.files import modified_at
from farm.system.removal import remove_tree
from farm.system.text import size

JOURNALS_BESIDE_A_BUCKET = 256 << 20
# Shares of a Redis. The rest is for the board, and for what workers save before the next look.
SWEEP_AT, SWEEP_TO = 0.8, 0.7
SLOW_SWEEP_SECONDS = 2
SLOW_SWEEP_PAUSE = 600
# Another bucket's tier that was used within this time may have a process in it, and keeps its folder.
TIER_IN_USE_SECONDS = 86400


def sweep_if_due(services: Services, warn: Callable[[str], None], *, bucket_is_away: bool) -> None:
    """Sweeps after a build, but not after each one if the store is so large that users would notice."""
    records = services.records
    (saved,) = records.load("marks", ["next-sweep"])
    if saved and time.time() < json.loads(saved):
        return
    start = time.monotonic()
    sweep_beside_bucket(services)
    if not bucket_is_away and has_limit(services.configured_store, services.settings.wanted_limit):
        sweep_to_its_limit(services, warn)
    if not bucket_is_away:
        # Without this, `farm stats` is only slower. A bucket's user may have no right to list or delete.
        with contextlib.suppress(FarmError):
            StoredUsage(services.configured_store, simulated=services.simulate).pack(SLOW_SWEEP_SECONDS)
    if time.monotonic() - start > SLOW_SWEEP_SECONDS:
        records.save("marks", {"next-sweep": json.dumps(time.time() + SLOW_SWEEP_PAUSE).encode()})


def sweep_to_its_limit(services: Services, warn: Callable[[str], None]) -> tuple[Swept, float]:
    """Also gives that limit."""
    store, wanted, chosen = services.configured_store, services.settings.wanted_limit, math.inf

    def choose(used: int) -> float:
        nonlocal chosen
        chosen = _agree_on_limit(store, wanted, used, warn) if has_limit(store, wanted) else math.inf
        return chosen

    return sweep_configured_store(services, choose), chosen


def sweep_configured_store(services: Services, limit_for: Callable[[int], float]) -> Swept:
    swept = sweep(services.configured_store, services.records, limit_for)
    if services.bucket and swept.removed:
        services.bucket.renew_id()
    return swept


def _agree_on_limit(store: Store, wanted: WantedLimit, used: int, warn: Callable[[str], None]) -> float:
    address, command = store.backend.address, "`farm cache limit SIZE`"
    if not (limit := limit_of(store, wanted, used)):
        warn(
            f"{address} holds {size(used)} and has no size limit, so it is not swept. Set one with {command}."
        )
        return math.inf
    if wanted.is_shared and limit != saved_limit(store):
        save_limit(store, limit)
    if not wanted.is_default and limit.size != wanted.size:
        own = f"keeps its own limit of {size(limit.size)}, whatever {wanted.setting} says"
        warn(f"{address} {own}. Change it with {command}.")
    return limit.size


def make_room(services: Services, incoming: int) -> None:
    """Sweeps a Redis that would otherwise fill before the build ends."""
    room = (store := services.carrier).backend.room()
    if room and room.free - incoming < (1 - SWEEP_AT) * room.total:
        # What other data has taken is not the store's to give back.
        sweep(store, services.records, lambda used: SWEEP_TO * (used + room.free) - incoming, low_water=1)


def sweep_beside_bucket(services: Services) -> None:
    if services.bucket:
        sweep(services.records, services.records, lambda _: JOURNALS_BESIDE_A_BUCKET, JOURNALS)
        sweep_tiers(services)


def sweep_tiers(services: Services) -> None:
    """The local tiers of all buckets share `store_limit`. The one that was used last is served first."""
    own, room = Path(services.tier.backend.address), int(services.settings.store_limit)
    services.tier.backend.now()
    for folder in sorted(own.parent.iterdir(), key=lambda folder: (folder != own, -modified_at(folder))):
        used_at, tier = modified_at(folder), Store(DirectoryBackend(folder))
        with contextlib.suppress(OSError):
            swept = sweep(tier, services.records, lambda _: room, CACHE)  # noqa: B023 - called at once
            room = max(0, room - swept.remaining)
            if folder != own:
                # Sweeping has marked it as used.
                os.utime(folder, ns=(used_at, used_at))
                if not swept.remaining and time.time() - used_at / 1e9 > TIER_IN_USE_SECONDS:
                    remove_tree(folder)
