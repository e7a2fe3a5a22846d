"""Finds the workers that have had a part in a store's results and tiling keys."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from farm.action import Result
from farm.store.backend import Namespace
from farm.store.packs import each_pack, results_in
from farm.store.store import Store
from farm.store.tiling_keys import read_key
from farm.system.content import Content

RESULTS_PER_READ = 1000


class Origin(NamedTuple):
    namespace: Namespace
    name: str
    # An empty name stands for those that are not known.
    workers: set[str]
    made_at: float
    is_packed: bool


def read_origins(store: Store, spool: Path) -> list[Origin]:
    """Of all that an eviction of everything or of its worker has not voided yet."""
    evictions = store.evictions().general()
    return [one for one in _all_origins(store, spool) if not evictions.voids(one.made_at, one.workers)]


def remove_loose(store: Store, origins: Iterable[Origin]) -> None:
    loose = [one for one in origins if not one.is_packed]
    for namespace in {one.namespace for one in loose}:
        store.backend.remove(namespace, [one.name for one in loose if one.namespace == namespace])


def _all_origins(store: Store, spool: Path) -> Iterator[Origin]:
    names = store.names("keys")
    yield from _of_keys(zip(names, store.contents("keys", names), strict=True), is_packed=False)
    names = store.names("results")
    for start in range(0, len(names), RESULTS_PER_READ):
        some = names[start : start + RESULTS_PER_READ]
        yield from _of_results(
            zip(some, store.load_models(Result, "results", some), strict=True), is_packed=False
        )
    for _, pack in each_pack(store, "key-packs", store.names("key-packs"), spool):
        yield from _of_keys(
            ((name, one.content()) for (_, name), one in (pack or {}).items()), is_packed=True
        )
    for _, pack in each_pack(store, "packs", store.names("packs"), spool):
        yield from _of_results(results_in(pack or {}).items(), is_packed=True)


def _of_keys(entries: Iterable[tuple[str, Content | None]], *, is_packed: bool) -> Iterator[Origin]:
    for name, entry in entries:
        if key := read_key(entry):
            yield Origin("keys", name, {key.facts.worker}, key.facts.made_at, is_packed)


def _of_results(results: Iterable[tuple[str, Result | None]], *, is_packed: bool) -> Iterator[Origin]:
    return (Origin("results", name, one.makers, one.made_at, is_packed) for name, one in results if one)
