"""Finds the workers that have had a part in a store's results and tiling keys."""

from typing import NamedTuple

from farm.action import Result
from farm.store.backend import UNFINISHED, Namespace
from farm.store.store import Store
from farm.store.tiling_keys import read_key

RESULTS_PER_READ = 1000


class Made(NamedTuple):
    """The workers that have had a part in each entry, by its name. An empty name stands for unknown ones."""

    keys: dict[str, set[str]]
    results: dict[str, set[str]]

    @property
    def workers(self) -> set[str]:
        return set[str]().union(*self.keys.values(), *self.results.values())

    def by(self, *workers: str) -> "Made":
        return Made(*({name: own for name, own in part.items() if own & {*workers}} for part in self))

    @property
    def entries(self) -> int:
        return len(self.keys) + len(self.results)


def read_origins(store: Store) -> Made:
    names = _names(store, "keys")
    keys = zip(names, map(read_key, store.contents("keys", names)), strict=True)
    made = Made({name: {key.facts.worker} for name, key in keys if key}, {})
    names = _names(store, "results")
    for start in range(0, len(names), RESULTS_PER_READ):
        some = names[start : start + RESULTS_PER_READ]
        results = zip(some, store.load_models(Result, "results", some), strict=True)
        made.results.update((name, result.makers) for name, result in results if result)
    return made


def remove_made(store: Store, made: Made) -> None:
    store.backend.remove("keys", list(made.keys))
    store.backend.remove("results", list(made.results))


def _names(store: Store, namespace: Namespace) -> list[str]:
    return [entry.key for entry in store.backend.entries(namespace) if not entry.key.endswith(UNFINISHED)]
