"""Looks in all caches for the tiling keys of one kernel."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from farm.store.caches import Caches
from farm.store.evictions import Evictions
from farm.store.pack_notes import PackNote, note_found
from farm.store.reader import StoreReader
from farm.store.sources import Source
from farm.store.tiling_keys import CompiledKey, find_keys, save_keys
from farm.store.unpacking import unpack_keys

# Its name, itself, and its source as in `Hit`.
FoundKey = tuple[str, CompiledKey, str]


class KeyLookup:
    """A kernel may ask several times, and each bucket gets one request."""

    def __init__(self, caches: Caches, pack: str, evictions: Evictions, scratch: Path) -> None:
        self._own, self._sources = caches.own, caches.sources
        self._pack, self._evictions, self._scratch = pack, evictions, scratch
        self._asked: set[Source] = set()

    def find(self, names: Iterable[str]) -> Iterator[FoundKey]:
        left = dict.fromkeys(names)

        def look_in(reader: StoreReader, source: str) -> Iterator[FoundKey]:
            for name, key in zip(wanted := list(left), find_keys(reader, wanted, self._scratch), strict=True):
                if key and not self._evictions.voids(key.facts.made_at, [key.facts.worker]):
                    del left[name]
                    yield name, key, source

        with self._sources.tolerating("Tiling keys could not be looked up"):
            yield from look_in(self._own, "")
        for source in self._sources.all:
            with self._sources.using(source):
                if left and source.open() and self._unpack(source):
                    yield from look_in(self._own, source.name_in_hits)
                if left and source.open() and source.has_loose("keys"):
                    for name, key, address in look_in(source.reader, source.name_in_hits):
                        if self._sources.bucket:
                            # From there it gets into a pack.
                            save_keys(self._own, {name: key})
                        yield name, key, address

    def _unpack(self, source: Source) -> bool:
        if not source.has_packs or source in self._asked:
            return False
        self._asked.add(source)
        if found := source.pack("key-packs", self._pack, self._scratch):
            members = unpack_keys(found.members, self._own)
            if self._sources.bucket:
                note_found(self._own, source, self._pack, PackNote(members=members), found.written_at)
        return bool(found)
