"""Removes from a store all that one worker has had a part in."""

from collections.abc import Iterable
from typing import NamedTuple

from farm.action import Result
from farm.store.backend import UNFINISHED, Namespace
from farm.store.store import Store
from farm.store.tiling_keys import read_key

RESULTS_PER_READ = 1000


class Evicted(NamedTuple):
    results: int
    tiling_keys: int
    # Those among both that an earlier release stored without all their workers' names.
    of_unknown_origin: int
    # The names that the store had.
    workers: set[str]


def evict_made_by(store: Store, worker: str) -> Evicted:
    # Keys first, or a running build could link one into a result after the results have been listed.
    keys = _names(store, "keys")
    found = map(read_key, store.contents("keys", keys))
    key_makers = [{key.facts.worker} if key else set() for key in found]
    removed_keys = _remove(store, "keys", keys, key_makers, worker)
    results = _names(store, "results")
    result_makers = [
        result.makers if result else set()
        for start in range(0, len(results), RESULTS_PER_READ)
        for result in store.load_models(Result, "results", results[start : start + RESULTS_PER_READ])
    ]
    removed_results = _remove(store, "results", results, result_makers, worker)
    every = key_makers + result_makers
    unknown = sum("" in makers and worker not in makers for makers in every)
    return Evicted(removed_results, removed_keys, unknown, set[str]().union(*every) - {""})


def _names(store: Store, namespace: Namespace) -> list[str]:
    return [entry.key for entry in store.backend.entries(namespace) if not entry.key.endswith(UNFINISHED)]


def _remove(
    store: Store, namespace: Namespace, names: list[str], makers: Iterable[set[str]], worker: str
) -> int:
    doomed = [name for name, own in zip(names, makers, strict=True) if own & {worker, ""}]
    store.backend.remove(namespace, doomed)
    return len(doomed)
