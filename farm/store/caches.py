"""Looks in a farm's own store, and then in those of `cache_from`, whose faults never fail a build."""

import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from farm.action import Action, Result
from farm.store.backend import Namespace
from farm.store.reader import Model, StoreReader, first_whole
from farm.store.store import Store
from farm.store.timed import SourceFailed, TimedBackend
from farm.system.logging import log

Wanted = TypeVar("Wanted", bound=Hashable)
Found = TypeVar("Found")
PAUSE_SECONDS = 600
MAX_CORRUPT_ENTRIES = 20
LONG_WAIT_SECONDS = 120


class Hit(NamedTuple):
    result: Result
    # The address of a store of `cache_from`, or nothing for the farm's own.
    source: str


class Source:
    """One store of `cache_from`."""

    def __init__(self, backend: TimedBackend) -> None:
        self.address = backend.address
        self._backend = backend
        self._reader: StoreReader | None = None
        self._paused_until = 0.0
        self._has_cost_much = False
        self._opening = threading.Lock()

    def open(self) -> StoreReader | None:
        """None for a while after it has failed."""
        with self._opening:
            if self._reader is None and time.monotonic() >= self._paused_until:
                self.pause()
                self._backend.check_exists()
                self._reader = StoreReader(self._backend)
            return self._reader

    def has_just_cost_much(self) -> bool:
        """True once. One that keeps just within its time limit goes on, but the user hears of it."""
        before, self._has_cost_much = self._has_cost_much, self._backend.seconds_waited > LONG_WAIT_SECONDS
        return self._has_cost_much and not before

    def pause(self) -> None:
        self._reader, self._paused_until = None, time.monotonic() + PAUSE_SECONDS


class Caches:
    def __init__(self, own: Store, sources: Sequence[Source] = ()) -> None:
        self.own, self.sources = own, sources
        self.warn: Callable[[str], None] = lambda text: log.warning("cache_from_failed", cause=text)

    def look_up(self, actions: Sequence[Action], *, copy: bool = True) -> list[Hit | None]:
        """With `copy`, a hit comes into the farm's own store with its files, each of them checked."""

        def find(reader: StoreReader, numbers: list[int]) -> Iterable[Result | None]:
            wanted = [actions[number] for number in numbers]
            return self._copy(reader, wanted) if copy and reader is not self.own else reader.look_up(wanted)

        hits = {
            number: Hit(result, source) for number, result, source in self.search(range(len(actions)), find)
        }
        return [hits.get(number) for number in range(len(actions))]

    def load_models(self, model: type[Model], namespace: Namespace, keys: Iterable[str]) -> dict[str, Model]:
        found = self.search(keys, lambda reader, wanted: reader.load_models(model, namespace, wanted))
        return {key: value for key, value, _ in found}

    def search(
        self, wanted: Iterable[Wanted], find: Callable[[StoreReader, list[Wanted]], Iterable[Found | None]]
    ) -> Iterator[tuple[Wanted, Found, str]]:
        """Asks each store for what those before it lack. Gives each find, and its source as in `Hit`."""
        left = dict.fromkeys(wanted)

        def ask(reader: StoreReader, address: str) -> Iterator[tuple[Wanted, Found, str]]:
            for item, found in zip(asked := list(left), find(reader, asked), strict=True):
                if found is not None:
                    del left[item]
                    yield item, found, address

        yield from ask(self.own, "")
        for source in self.sources:
            try:
                if left and (reader := source.open()):
                    yield from ask(reader, source.address)
                    self._check_soundness(reader)
                    if source.has_just_cost_much():
                        self.warn(f"cache_from {source.address} has taken over {LONG_WAIT_SECONDS} s so far.")
            except SourceFailed as failure:
                source.pause()
                self.warn(
                    f"cache_from {source.address} is not used for {PAUSE_SECONDS // 60} minutes. {failure}"
                )

    def _copy(self, source: StoreReader, actions: Sequence[Action]) -> list[Result | None]:
        candidates = source.results(actions)
        lacking = self.own.missing(blob for results in candidates for one in results for blob in one.blobs)
        results = first_whole(candidates, self.own.copy_from(source, "blobs", list(lacking)))
        self.own.put_results((action, one) for action, one in zip(actions, results, strict=True) if one)
        return results

    def _check_soundness(self, reader: StoreReader) -> None:
        fix = "Its writer repairs an entry when it next reads it."
        if reader.corrupt_entries > MAX_CORRUPT_ENTRIES:
            raise SourceFailed(f"Many of its entries are corrupt. {fix}")
        if reader.corrupt_entries:
            self.warn(
                f"cache_from {reader.backend.address} has corrupt entries, which count as misses. {fix}"
            )
