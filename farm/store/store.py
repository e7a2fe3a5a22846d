"""Blobs, results and records on top of a back end: compressed, and checked when read."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import zstandard
from pydantic import BaseModel, ValidationError

from farm.action import Action, Result, digest_of
from farm.errors import FarmError
from farm.store.backend import Backend, Namespace
from farm.system.logging import log

Model = TypeVar("Model", bound=BaseModel)
# Blobs move in batches, which bound the memory that they take. Their sizes are not known before a read.
BYTES_PER_WRITE = 8 << 20
BLOBS_PER_READ = 32


class MissingBlob(FarmError):
    def __init__(self, digest: str, address: str) -> None:
        super().__init__(f"The store at {address} no longer has the file {digest[:12]}. Build again.")


class Store:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def put(self, *contents: bytes) -> list[str]:
        digests = [digest_of(data) for data in contents]
        self.put_blobs(zip(digests, contents, strict=True))
        return digests

    def put_blobs(self, blobs: Iterable[tuple[str, bytes]]) -> None:
        """Each is a digest with its contents."""
        batch, size = {}, 0
        for digest, data in blobs:
            batch[digest] = data
            size += len(data)
            if size > BYTES_PER_WRITE:
                self.save("blobs", batch)
                batch, size = {}, 0
        self.save("blobs", batch)

    def get(self, digest: str) -> bytes:
        return next(self.get_blobs([digest]))

    def get_blobs(self, digests: Sequence[str]) -> Iterator[bytes]:
        for start in range(0, len(digests), BLOBS_PER_READ):
            batch = digests[start : start + BLOBS_PER_READ]
            for digest, data in zip(batch, self.load("blobs", batch), strict=True):
                if data is None or digest_of(data) != digest:
                    if data is not None:
                        self._discard("blobs", digest)
                    raise MissingBlob(digest, self.backend.address)
                yield data

    def get_model(self, model: type[Model], digest: str) -> Model:
        try:
            return model.model_validate_json(self.get(digest))
        except ValidationError as error:
            cause = error.errors()[0]["msg"]
            raise FarmError(f"The stored {model.__name__} {digest[:12]} is refused: {cause}.") from error

    def missing(self, digests: Iterable[str]) -> set[str]:
        """The digests that are absent. The rest are marked as used, which protects them during a build."""
        keys = list(set(digests))
        return {key for key, found in zip(keys, self.backend.touch("blobs", keys), strict=True) if not found}

    def unreadable(self, digests: Iterable[str]) -> set[str]:
        """Like `missing`, but it reads each blob, and so also finds and discards the corrupt ones."""
        lost = set()
        for digest in set(digests):
            try:
                self.get(digest)
            except MissingBlob:
                lost.add(digest)
        return lost

    def look_up(self, actions: Sequence[Action]) -> list[Result | None]:
        """The cached result of each action, if all of its files are still here."""
        candidates = [action.keys for action in actions]
        keys = list({key for pair in candidates for key in pair})
        loaded = zip(keys, self.load_models(Result, "results", keys), strict=True)
        results = {key: result for key, result in loaded if result}
        self.backend.touch("results", list(results))
        needed = [blob for result in results.values() for blob in result.blobs]
        # A hit does without these, but the next miss is explained by them, so they must age with it.
        origins = [result.action for result in results.values()] + [action.inputs for action in actions]
        missing = self.missing(needed + origins)
        whole = {key: result for key, result in results.items() if missing.isdisjoint(result.blobs)}
        return [whole.get(unopened) or whole.get(exact) for unopened, exact in candidates]

    def put_result(self, action: Action, result: Result) -> None:
        key = action.key if result.opened_watched else action.keys.unopened
        self.save("results", {key: result.encode()})

    def delete_results(self, actions: Iterable[Action]) -> None:
        self.backend.remove("results", [key for action in actions for key in action.keys])

    def save(self, namespace: Namespace, values: Mapping[str, bytes]) -> None:
        compressor = zstandard.ZstdCompressor(level=1, write_checksum=True)
        self.backend.write(namespace, {key: compressor.compress(data) for key, data in values.items()})

    def load(self, namespace: Namespace, keys: Sequence[str]) -> list[bytes | None]:
        decompressor = zstandard.ZstdDecompressor()
        contents: list[bytes | None] = []
        for key, packed in zip(keys, self.backend.read(namespace, keys), strict=True):
            try:
                contents.append(None if packed is None else decompressor.decompress(packed))
            except (zstandard.ZstdError, MemoryError):
                self._discard(namespace, key)
                contents.append(None)
        return contents

    def load_models(
        self, model: type[Model], namespace: Namespace, keys: Sequence[str]
    ) -> list[Model | None]:
        models: list[Model | None] = []
        for key, data in zip(keys, self.load(namespace, keys), strict=True):
            try:
                models.append(None if data is None else model.model_validate_json(data))
            except ValidationError as error:
                # Left in place: a later release may have written it.
                log.warning("record_unreadable", shelf=namespace, key=key, cause=error.errors()[0]["msg"])
                models.append(None)
        return models

    def _discard(self, namespace: Namespace, key: str) -> None:
        log.warning("store_entry_corrupt", shelf=namespace, key=key, store=self.backend.address)
        self.backend.remove(namespace, [key])
