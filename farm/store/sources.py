"""A remote cache as lookups see it: a store of `cache_from`, or the build's own bucket."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence, Sized
from pathlib import Path

from farm.errors import FarmError
from farm.store.backend import BucketLabel, Namespace
from farm.store.evictions import Evictions
from farm.store.packs import FoundPack, read_pack
from farm.store.reader import StoreReader
from farm.store.timed import SourceFailed, TimedBackend
from farm.system.logging import log
from farm.system.retrying import tolerating
from farm.system.text import counted

PAUSE_MINUTES, OWN_PAUSE_MINUTES = 10, 1
# An eviction on another host is heard of within this time.
EVICTIONS_SECONDS = 30
# At the slowest rate that a source may have, this many first chunks still arrive in time.
PACKS_AT_ONCE = 8
MAX_CORRUPT_ENTRIES = 20
LONG_WAIT_SECONDS = 120


class Source:
    def __init__(
        self, backend: TimedBackend, *, has_packs: bool, is_own: bool = False, has_workers: bool = False
    ) -> None:
        """A bucket `has_workers` if a farm's workers save their results there, which they do one by one."""
        self.address, self.backend = backend.address, backend
        self.has_packs, self.is_own, self._has_workers = has_packs, is_own, has_workers
        # A build's own bucket is its store, so reports name no source for its hits.
        self.name_in_hits = "" if is_own else self.address
        self._subject = f"The bucket {self.address}" if is_own else f"cache_from {self.address}"
        self.reader = StoreReader(backend)
        self._is_open = self._has_cost_much = False
        self._paused_until = 0.0
        # It is the build's own bucket, and stores of `cache_from` follow.
        self.is_before_others = self._has_listed = False
        self._all_packs: set[str] | None = None
        self.last_evictions, self._evictions_read = Evictions(), -math.inf
        self._opening = threading.RLock()

    def open(self) -> bool:
        """False for a while after it has failed."""
        with self._opening:
            if not self._is_open and time.monotonic() >= self._paused_until:
                self._pause()
                self.reader = StoreReader(self.backend)
                self.backend.check_exists()
                self._is_open = True
            return self._is_open

    @property
    def label(self) -> BucketLabel | None:
        """Of a bucket that is open."""
        return self.backend.bucket.label

    def evictions(self) -> Evictions:
        with self._opening:
            if time.monotonic() > self._evictions_read + EVICTIONS_SECONDS:
                began = time.monotonic()
                try:
                    self.last_evictions, self._evictions_read = self.reader.evictions(), began
                except FarmError as error:
                    raise SourceFailed(str(error)) from error
            return self.last_evictions

    def has_loose(self, namespace: Namespace) -> bool:
        """Whether it is worth asking for entries one by one."""
        if not self.has_packs or namespace == "blobs" or (namespace == "results" and self._has_workers):
            return True
        return bool(self.label and self.label.has_loose_entries)

    def may_have_pack(self, name: str) -> bool:
        """Of results. A pull request's prefix has few, so one listing spares a miss for each operator."""
        if self.is_before_others and not self._has_listed:
            self._has_listed, self._all_packs = True, self.backend.keys_if_few("packs")
        return self._all_packs is None or name in self._all_packs

    def pack(self, namespace: Namespace, name: str, folder: Path) -> FoundPack | None:
        return read_pack(self.reader, namespace, name, self.backend.read_dated(namespace, name), folder)

    def warnings(self) -> list[str]:
        """It raises if the source is no longer worth asking. One that is just quick enough goes on."""
        corrupt, fix = len(self.reader.corrupt_keys), "A build that can write there replaces what it needs."
        if corrupt > MAX_CORRUPT_ENTRIES:
            raise SourceFailed(f"Many of its entries are corrupt. {fix}")
        found = [f"{self._subject} has corrupt entries, which count as misses. {fix}"] * bool(corrupt)
        if not self._has_cost_much and self.backend.seconds_waited > LONG_WAIT_SECONDS:
            self._has_cost_much = True
            found.append(f"{self._subject} has taken over {LONG_WAIT_SECONDS} s so far.")
        return found

    def give_up(self, failure: SourceFailed) -> str:
        """Returns the warning."""
        minutes = self._pause()
        return f"{self._subject} is not used for {counted(minutes, 'minute')}. {failure}"

    def _pause(self) -> int:
        minutes = OWN_PAUSE_MINUTES if self.is_own else PAUSE_MINUTES
        self._is_open, self._paused_until = False, time.monotonic() + 60 * minutes
        return minutes


class Sources:
    """All of them, in the order in which they are asked. A fault of one is only a warning."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.all = sources
        self.bucket = next((source for source in sources if source.is_own), None)
        if self.bucket:
            self.bucket.is_before_others = len(sources) > 1
        self.have_packs = any(source.has_packs for source in sources)
        self.warn: Callable[[str], None] = lambda text: log.warning("cache_failed", cause=text)

    def open(self) -> None:
        """Connecting takes a while, and so is worth doing before the first lookup."""
        self.ask(lambda _: None, while_any=self.all)

    def ask(self, ask: Callable[[Source], None], *, while_any: Sized) -> None:
        for source in self.all:
            with self.using(source):
                if len(while_any) and source.open():
                    ask(source)

    @contextlib.contextmanager
    def using(self, source: Source) -> Iterator[None]:
        with self.tolerating(f"What {source.address} has could not be copied"):
            try:
                yield
                for text in source.warnings():
                    self.warn(text)
            except SourceFailed as failure:
                self.warn(source.give_up(failure))

    def tolerating(self, effect: str) -> contextlib.AbstractContextManager[None]:
        return tolerating(effect, self.warn)
