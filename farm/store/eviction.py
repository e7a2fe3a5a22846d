"""Keeps a store within its size limit: tiling keys go first, and of each kind the least recently used.

A build marks all that it needs as used, so whatever was used since the oldest running build began stays,
except for tiling keys.
"""

import json
import time
from collections.abc import Sequence
from typing import NamedTuple

from farm.store.backend import Namespace, StoredEntry
from farm.store.store import Store

# History is left out: it is small, and worth most when the results are gone.
EVICTABLE: tuple[Namespace, ...] = ("keys", "blobs", "results", "builds", "journals")
SILENT_BUILD_SECONDS = 600
# Going a little below the limit spares the next build another eviction.
LOW_WATER = 0.9
SLOW_SWEEP_SECONDS = 2
SLOW_SWEEP_PAUSE = 600


class Swept(NamedTuple):
    removed: int
    freed: int
    remaining: int


class Pin:
    """Tells every sweep that a build is running, and since when."""

    def __init__(self, store: Store, build: str) -> None:
        self._store = store
        self._keys = [f"{build}.began", f"{build}.alive"]
        self.renew()

    def renew(self) -> None:
        if not self._store.backend.touch("marks", self._keys[1:])[0]:
            self._store.save("marks", dict.fromkeys(self._keys, b""))

    def release(self) -> None:
        self._store.backend.remove("marks", self._keys)


def sweep(store: Store, limit: int, namespaces: Sequence[Namespace] = EVICTABLE) -> Swept:
    fence = _oldest_need(store)
    entries = [(entry, namespace) for namespace in namespaces for entry in store.backend.entries(namespace)]
    total = remaining = sum(entry.size for entry, _ in entries)
    doomed: dict[Namespace, list[StoredEntry]] = {namespace: [] for namespace in namespaces}
    unneeded = [pair for pair in entries if pair[0].used < fence] if total > limit else []
    unneeded.sort(key=lambda pair: (pair[1] != "keys", pair[0].used))
    # No build fails for want of a tiling key, so even its own may go rather than fill the store.
    in_use = (
        [pair for pair in entries if pair[1] == "keys" and pair[0].used >= fence] if total > limit else []
    )
    for entry, namespace in unneeded + sorted(in_use, key=lambda pair: pair[0].used):
        if remaining <= limit * LOW_WATER:
            break
        doomed[namespace].append(entry)
        remaining -= entry.size
    for namespace, chosen in doomed.items():
        spared = None if namespace == "keys" else fence
        store.backend.remove(namespace, [entry.key for entry in chosen], unless_used_since=spared)
    return Swept(sum(map(len, doomed.values())), total - remaining, remaining)


def sweep_if_due(store: Store, limit: int) -> None:
    """Sweeps after a build, but not after each one if the store is so large that users would notice."""
    (saved,) = store.load("marks", ["next-sweep"])
    if saved and time.time() < json.loads(saved):
        return
    start = time.monotonic()
    sweep(store, limit)
    if time.monotonic() - start > SLOW_SWEEP_SECONDS:
        store.save("marks", {"next-sweep": json.dumps(time.time() + SLOW_SWEEP_PAUSE).encode()})


def _oldest_need(store: Store) -> float:
    now = store.backend.now()
    used = {entry.key: entry.used for entry in store.backend.entries("marks")}
    alive = {key.removesuffix(".alive") for key, at in used.items() if now - at < SILENT_BUILD_SECONDS}
    builds = {key: key.rpartition(".")[0] for key in used if "." in key}
    over = [key for key, build in builds.items() if build not in alive]
    store.backend.remove("marks", over, unless_used_since=now - SILENT_BUILD_SECONDS)
    return min([now, *(used[key] for key, build in builds.items() if build in alive)])
