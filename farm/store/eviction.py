"""Keeps a store within its size limit: tiling keys go first, and of each kind the least recently used."""

import json
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from farm.store.backend import UNFINISHED, UNFINISHED_SECONDS, Namespace, StoredEntry
from farm.store.pins import needed_by_running_builds
from farm.store.store import Store

# History is left out: it is small, and worth most when the results are gone.
CACHE: tuple[Namespace, ...] = ("keys", "blobs", "results")
JOURNALS: tuple[Namespace, ...] = ("builds", "journals")
# Going a little below the limit spares the next build another eviction.
LOW_WATER = 0.9
JOURNALS_BESIDE_A_BUCKET = 256 << 20
SLOW_SWEEP_SECONDS = 2
SLOW_SWEEP_PAUSE = 600


class Swept(NamedTuple):
    removed: int
    freed: int
    remaining: int


def sweep(
    store: Store, records: Store, limit: float, namespaces: Sequence[Namespace] = CACHE + JOURNALS
) -> Swept:
    """`records` has the pins. What running builds need stays, even beyond the limit."""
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
        since = min(fence, now - needed.seconds_for_results) if namespace == "results" else fence
        is_recent = bool(needed.builds) and entry.used >= since
        if namespace == "keys":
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
    is_too_large = total - sum(entry.size for rank, _, entry, _ in turns if not rank) > limit
    doomed: dict[tuple[Namespace, float | None], list[str]] = defaultdict(list)
    for rank, _, entry, namespace in sorted(turns):
        if rank and (not is_too_large or remaining <= limit * LOW_WATER):
            break
        doomed[namespace, fence if rank == 2 else None].append(entry.key)
        remaining -= entry.size
    for (namespace, spared), keys in doomed.items():
        store.backend.remove(namespace, keys, unless_used_since=spared)
    return Swept(sum(map(len, doomed.values())), total - remaining, remaining)


def sweep_journals_beside(store: Store, records: Store) -> None:
    if records is not store:
        sweep(records, records, JOURNALS_BESIDE_A_BUCKET, JOURNALS)


def sweep_if_due(store: Store, records: Store, limit: int | None) -> None:
    """Sweeps after a build, but not after each one if the store is so large that users would notice."""
    (saved,) = records.load("marks", ["next-sweep"])
    if saved and time.time() < json.loads(saved):
        return
    start = time.monotonic()
    if limit is not None:
        sweep(store, records, limit)
    sweep_journals_beside(store, records)
    if time.monotonic() - start > SLOW_SWEEP_SECONDS:
        records.save("marks", {"next-sweep": json.dumps(time.time() + SLOW_SWEEP_PAUSE).encode()})
