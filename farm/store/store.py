"""A store that may be written: it compresses what it saves, marks what is used, and drops what is corrupt."""

import contextlib
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import zstandard

from farm.action import Action, Result, digest_of
from farm.errors import EVICTION_FIX, FarmError
from farm.store.backend import CHUNK_BYTES, UNFINISHED, Backend, Namespace
from farm.store.evictions import Evictions
from farm.store.reader import LATEST_EVICTIONS, MissingBlob, Query, StoreReader
from farm.system.content import SMALL_BYTES, Content, pieces_of, size_of
from farm.system.logging import log

BYTES_PER_WRITE = 2 * CHUNK_BYTES
MAX_WRITE_ATTEMPTS = 3
MAX_EVICTION_ROUNDS = 20


class Store(StoreReader):
    backend: Backend

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)

    def put(self, *contents: bytes) -> list[str]:
        digests = [digest_of(data) for data in contents]
        self.save_each("blobs", zip(digests, contents, strict=True))
        return digests

    def put_results(self, results: Iterable[tuple[Action, Result]]) -> None:
        self.save_each("results", ((action.cache_keys.of(one), one.encode()) for action, one in results))

    def add_evictions(self, new: Evictions) -> Evictions:
        """Each writer also saves a copy under a name of its own, so that none can undo another's marks.

        Returns all that the store then has.
        """
        for _ in range(MAX_EVICTION_ROUNDS):
            names = self.names("evictions")
            found = {}
            for name, data in zip(names, self.load("evictions", names), strict=True):
                with contextlib.suppress(FarmError):
                    found[name] = Evictions.decode(data, self.backend.address)
            new = reduce(operator.or_, found.values(), new)
            # A copy that has just vanished was replaced by one that is not in the listing.
            is_whole = len(found) == len(names) or names == self.names("evictions")
            if is_whole and found.get(LATEST_EVICTIONS, Evictions()).includes(new):
                return new
            own = digest_of(data := new.encode())
            self.save("evictions", {own: data})
            self.save("evictions", {LATEST_EVICTIONS: data})
            with contextlib.suppress(FarmError):
                self.backend.remove("evictions", list(found.keys() - {own, LATEST_EVICTIONS}))
        raise FarmError(f"The evictions in {self.backend.address} keep changing. Try again.")

    def repaired_evictions(self) -> Evictions:
        """A damaged list is made again from its copies."""
        return self.add_evictions(Evictions())

    def names(self, namespace: Namespace) -> list[str]:
        return sorted(one.key for one in self.backend.entries(namespace) if not one.key.endswith(UNFINISHED))

    def delete_results(self, actions: Iterable[Action]) -> None:
        self.backend.remove("results", list({key for action in actions for key in action.cache_keys}))

    def save(self, namespace: Namespace, values: Mapping[str, Content]) -> None:
        self.save_each(namespace, values.items())

    def save_each(self, namespace: Namespace, values: Iterable[tuple[str, Content]]) -> None:
        compressor = zstandard.ZstdCompressor(level=1, write_checksum=True)
        batch, size = {}, 0
        for key, content in values:
            if not isinstance(content, bytes) or len(content) > SMALL_BYTES:
                self._save_large(namespace, key, content, compressor)
                continue
            batch[key] = compressor.compress(content)
            if (size := size + len(batch[key])) > BYTES_PER_WRITE:
                self.backend.write(namespace, batch)
                batch, size = {}, 0
        self.backend.write(namespace, batch)

    def copy_from(self, source: StoreReader, namespace: Namespace, keys: Sequence[str]) -> set[str]:
        """Returns the keys that were left out, being absent or corrupt there."""
        left_out = set()

        def small_ones() -> Iterator[tuple[str, bytes]]:
            for key, content in zip(keys, source.contents(namespace, keys), strict=True):
                if isinstance(content, bytes):
                    yield key, content
                elif content is None or not self._save_if_sound(namespace, key, content):
                    left_out.add(key)

        self.save_each(namespace, small_ones())
        return left_out

    def _save_if_sound(self, namespace: Namespace, key: str, content: Content) -> bool:
        try:
            self.save(namespace, {key: content})
        except MissingBlob:
            return False
        return True

    def _save_large(
        self, namespace: Namespace, key: str, content: Content, compressor: zstandard.ZstdCompressor
    ) -> None:
        def chunks() -> Iterator[bytes]:
            chunker: Any = compressor.chunker(size=size_of(content), chunk_size=CHUNK_BYTES)
            for piece in pieces_of(content):
                yield from chunker.compress(piece)
            yield from chunker.finish()

        if not any(self.backend.write_chunks(namespace, key, chunks()) for _ in range(MAX_WRITE_ATTEMPTS)):
            raise FarmError(
                f"The store at {self.backend.address} keeps losing parts of a large file. {EVICTION_FIX}"
            )

    def _read(self, namespace: Namespace, keys: Sequence[str], as_use: bool) -> Iterator[bytes | None]:
        return (self.backend.read_and_touch if as_use else self.backend.read)(namespace, keys)

    def _find(self, namespace: Namespace, keys: Sequence[str]) -> list[bool]:
        return self.backend.touch(namespace, keys)

    def _used_by(self, queries: Sequence[Query], candidates: list[list[Result]]) -> list[str]:
        # A hit does without these, but the next miss is explained by them, so they must age with it.
        origins = [
            digest
            for query, results in zip(queries, candidates, strict=True)
            for result in results
            for digest in (result.action, query.action.inputs)
        ]
        return super()._used_by(queries, candidates) + origins

    def _note_corrupt(self, namespace: Namespace, key: str) -> None:
        log.warning("store_entry_corrupt", shelf=namespace, key=key, store=self.backend.address)
        self.backend.remove(namespace, [key])
