"""Reads blobs, results and records from a back end, and checks them. It never writes."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import zstandard
from pydantic import BaseModel, ValidationError

from farm.action import Action, CacheKeys, Result, digest_of
from farm.errors import FarmError
from farm.store.backend import CHUNK_BYTES, Namespace, ReadableBackend
from farm.store.evictions import Evictions
from farm.system.content import SMALL_BYTES, Content, LargeContent, as_file, pieces_of, whole
from farm.system.logging import log

Model = TypeVar("Model", bound=BaseModel)
# A fixed name, since a reader may have no right to list.
LATEST_EVICTIONS = "latest"


class Query(NamedTuple):
    """What it takes to look up one action, worked out once for all stores."""

    action: Action
    keys: CacheKeys
    evictions: Evictions

    @classmethod
    def of(cls, action: Action, evictions: Evictions | None = None) -> "Query":
        return cls(action, action.cache_keys, (evictions or Evictions()).about(action))

    def among(self, results: Mapping[str, Result | None]) -> list[Result]:
        """Those that hold for it, the best first."""
        found = filter(None, map(results.get, dict.fromkeys(self.keys)))
        return [one for one in found if not self.evictions.voids_result(one)]


class MissingBlob(FarmError):
    def __init__(self, digest: str, address: str) -> None:
        super().__init__(f"The store at {address} no longer has the file {digest[:12]}. Build again.")


class StoreReader:
    def __init__(self, backend: ReadableBackend) -> None:
        self.backend = backend
        self.corrupt_keys: set[tuple[Namespace, str]] = set()

    def contents(
        self, namespace: Namespace, keys: Sequence[str], *, as_use: bool = False
    ) -> Iterator[Content | None]:
        """None if absent or corrupt. A large one is checked as it is read, and may raise MissingBlob then."""
        decompressor = zstandard.ZstdDecompressor()
        for key, first in zip(keys, self._read(namespace, keys, as_use), strict=True):
            yield None if first is None else self._unpack(namespace, key, first, decompressor)

    def decode(self, namespace: Namespace, key: str, first: bytes) -> Content | None:
        """As `contents`, for an entry whose first chunk has been read."""
        return self._unpack(namespace, key, first, zstandard.ZstdDecompressor())

    def evictions(self) -> Evictions:
        (first,) = self.backend.read("evictions", [LATEST_EVICTIONS])
        if first is None:
            return Evictions()
        data = _whole_or_none(self.decode("evictions", LATEST_EVICTIONS, first))
        return Evictions.decode(data, self.backend.address)

    def blobs(self, digests: Sequence[str]) -> Iterator[Content]:
        for digest, content in zip(digests, self.contents("blobs", digests), strict=True):
            if content is None:
                raise MissingBlob(digest, self.backend.address)
            yield content

    def get(self, digest: str) -> bytes:
        return next(self.get_blobs([digest]))

    def get_blobs(self, digests: Sequence[str]) -> Iterator[bytes]:
        return map(whole, self.blobs(digests))

    def get_model(self, model: type[Model], digest: str) -> Model:
        try:
            return model.model_validate_json(self.get(digest))
        except ValidationError as error:
            cause = error.errors()[0]["msg"]
            raise FarmError(f"The stored {model.__name__} {digest[:12]} is refused: {cause}.") from error

    def missing(self, digests: Iterable[str]) -> set[str]:
        keys = list(set(digests))
        return {key for key, found in zip(keys, self._find("blobs", keys), strict=True) if not found}

    def unreadable(self, digests: Iterable[str]) -> set[str]:
        """Like `missing`, but it reads each blob, and so also finds the corrupt ones."""
        keys = list(set(digests))
        return {
            key for key, one in zip(keys, self.contents("blobs", keys), strict=True) if not _is_sound(one)
        }

    def results(self, queries: Sequence[Query]) -> list[list[Result]]:
        """Those that hold for each action, the best first. Their files may be gone."""
        keys = list({key for query in queries for key in query.keys})
        found = dict(zip(keys, self.load_models(Result, "results", keys, as_use=True), strict=True))
        return [query.among(found) for query in queries]

    def look_up(self, queries: Sequence[Query]) -> list[Result | None]:
        """The cached result of each action, if all of its files are still here."""
        candidates = self.results(queries)
        return first_whole(candidates, self.missing(self._used_by(queries, candidates)))

    def load(self, namespace: Namespace, keys: Sequence[str]) -> list[bytes | None]:
        return list(map(_whole_or_none, self.contents(namespace, keys)))

    def load_models(
        self, model: type[Model], namespace: Namespace, keys: Sequence[str], *, as_use: bool = False
    ) -> list[Model | None]:
        models: list[Model | None] = []
        for key, content in zip(keys, self.contents(namespace, keys, as_use=as_use), strict=True):
            try:
                data = _whole_or_none(content)
                models.append(None if data is None else model.model_validate_json(data))
            except ValidationError as error:
                # Left in place: a later release may have written it.
                log.warning("record_unreadable", shelf=namespace, key=key, cause=error.errors()[0]["msg"])
                models.append(None)
        return models

    # `Store` replaces these, to mark what is used and to remove what is corrupt.

    def _read(self, namespace: Namespace, keys: Sequence[str], as_use: bool) -> Iterator[bytes | None]:
        return self.backend.read(namespace, keys)

    def _find(self, namespace: Namespace, keys: Sequence[str]) -> list[bool]:
        return self.backend.has(namespace, keys)

    def _used_by(self, queries: Sequence[Query], candidates: list[list[Result]]) -> list[str]:
        return [blob for results in candidates for result in results for blob in result.blobs]

    def _note_corrupt(self, namespace: Namespace, key: str) -> None:
        self.corrupt_keys.add((namespace, key))

    def _unpack(
        self, namespace: Namespace, key: str, first: bytes, decompressor: zstandard.ZstdDecompressor
    ) -> Content | None:
        try:
            if (size := zstandard.frame_content_size(first)) > SMALL_BYTES:
                return LargeContent(size, partial(self._unpack_large, namespace, key, first, size))
            data = decompressor.decompress(first)
            if namespace != "blobs" or digest_of(data) == key:
                return data
        except zstandard.ZstdError:
            pass
        self._note_corrupt(namespace, key)
        return None

    def _unpack_large(self, namespace: Namespace, key: str, first: bytes, size: int) -> Iterator[bytes]:
        rest = self.backend.read_rest(namespace, key) if len(first) == CHUNK_BYTES else ()
        packed, digest = as_file(itertools.chain([first], rest)), hashlib.sha256()
        try:
            for piece in zstandard.ZstdDecompressor().read_to_iter(packed, write_size=CHUNK_BYTES):
                digest.update(piece)
                if (size := size - len(piece)) < 0:
                    break
                yield piece
            if not size and (namespace != "blobs" or digest.hexdigest() == key):
                return
        except zstandard.ZstdError:
            pass
        self._note_corrupt(namespace, key)
        raise MissingBlob(key, self.backend.address)


def first_whole(candidates: list[list[Result]], missing: set[str]) -> list[Result | None]:
    return [next((one for one in results if missing.isdisjoint(one.blobs)), None) for results in candidates]


def _is_sound(content: Content | None) -> bool:
    try:
        return content is not None and sum(map(len, pieces_of(content))) >= 0
    except MissingBlob:
        return False


def _whole_or_none(content: Content | None) -> bytes | None:
    try:
        return None if content is None else whole(content)
    except MissingBlob:
        return None
