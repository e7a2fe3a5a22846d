"""Keeps a store within its size limit: tiling keys go first, and of each kind the least recently used."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from farm.store.backend import UNFINISHED, UNFINISHED_SECONDS, Namespace, StoredEntry
from farm.store.pins import needed_by_running_builds
from farm.store.store import Store

# Evictions, history and stats are left out. They are small, and worth most when the results are gone.
TILING_KEYS: tuple[Namespace, ...] = ("keys", "key-packs")
CACHE: tuple[Namespace, ...] = (*TILING_KEYS, "blobs", "results", "packs", "pack-notes")
JOURNALS: tuple[Namespace, ...] = ("builds", "journals")
# Pins do not list these, so all stay that were used since the oldest running build began.
_UNLISTED: tuple[Namespace, ...] = ("results", "packs", "pack-notes")
# Going a little below the limit spares the next build another sweep.
LOW_WATER = 0.9


class Swept(NamedTuple):
    removed: int
    freed: int
    remaining: int


def sweep(
    store: Store,
    records: Store,
    limit_for: Callable[[int], float],
    namespaces: Sequence[Namespace] = CACHE + JOURNALS,
    low_water: float = LOW_WATER,
) -> Swept:
    """`limit_for` gets the present size. `records` has the pins: what running builds need always stays."""
    began = store.backend.now()
    listings = {namespace: store.backend.entries(namespace) for namespace in namespaces}
    # Only now, since a listing can take minutes.
    now = store.backend.now()
    needed = needed_by_running_builds(records, now if records is store else records.backend.now())
    fence = min(began, now - needed.seconds)

    def turn(entry: StoredEntry, namespace: Namespace) -> int | None:
        """The lowest goes first, and 0 whatever the limit is."""
        if entry.key.endswith(UNFINISHED) and began - entry.used > UNFINISHED_SECONDS:
            return 0
        since = min(fence, now - needed.seconds_for_results) if namespace in _UNLISTED else fence
        is_recent = bool(needed.builds) and entry.used >= since
        if namespace in TILING_KEYS:
            # No build fails for want of a tiling key, so even its own may go rather than fill the store.
            return 3 if is_recent else 1
        return None if is_recent or needed.includes(entry.key) else 2

    turns = [
        (rank, entry.used, entry, namespace)
        for namespace, entries in listings.items()
        for entry in entries
        if (rank := turn(entry, namespace)) is not None
    ]
    total = remaining = sum(entry.size for entries in listings.values() for entry in entries)
    limit = limit_for(total)
    is_too_large = total - sum(entry.size for rank, _, entry, _ in turns if not rank) > limit
    doomed: dict[tuple[Namespace, float | None], list[str]] = defaultdict(list)
    for rank, _, entry, namespace in sorted(turns):
        if rank and (not is_too_large or remaining <= limit * low_water):
            break
        doomed[namespace, fence if rank == 2 else None].append(entry.key)
        remaining -= entry.size
    for (namespace, spared), keys in doomed.items():
        store.backend.remove(namespace, keys, unless_used_since=spared)
    return Swept(sum(map(len, doomed.values())), total - remaining, remaining)
