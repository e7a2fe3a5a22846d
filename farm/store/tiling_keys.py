"""Compiled tiling keys. Each entry stands alone: a line of JSON, and then the object."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, FiniteFloat, ValidationError

from farm.action import Action, Digest, Result
from farm.store.backend import Namespace
from farm.store.evictions import key_group
from farm.store.reader import MissingBlob, StoreReader
from farm.store.store import Store
from farm.system.content import Content, private_copy, split_first_line, with_first_line


class KeyFacts(BaseModel):
    version: Literal[1] = 1
    log: str
    seconds: float
    memory: int
    # The worker that compiled it, and the id of the build. Releases before 0.3 kept neither.
    worker: str = ""
    build: str = ""
    # As in `Result`.
    made_at: FiniteFloat = 0
    key_pack: Digest | None = None


class CompiledKey(NamedTuple):
    facts: KeyFacts
    object: Content


def save_keys(store: Store, keys: Mapping[str, CompiledKey]) -> None:
    store.save_each("keys", ((name, _entry_of(key)) for name, key in keys.items()))


def _entry_of(key: CompiledKey) -> Content:
    return with_first_line(key.facts.model_dump_json().encode(), key.object)


def find_keys(store: StoreReader, names: Sequence[str], scratch: Path) -> Iterator[CompiledKey | None]:
    """They are marked as used. A large object is checked, and lies in `scratch` for as long as it is held."""
    for entry in store.contents("keys", names, as_use=True):
        key = read_key(entry)
        try:
            yield key and key._replace(object=private_copy(key.object, scratch))
        except MissingBlob:
            yield None


def read_key(entry: Content | None) -> CompiledKey | None:
    try:
        line, data = split_first_line(entry or b"")
        return CompiledKey(KeyFacts.model_validate_json(line), data) if line else None
    except (ValidationError, MissingBlob):
        # A later release wrote it, or it is corrupt.
        return None


def made_at_of(store: StoreReader, namespace: Namespace, names: Sequence[str]) -> dict[str, float]:
    """Of those of the results or tiling keys that the store has."""
    found: Iterable[Result | KeyFacts | None] = (
        store.load_models(Result, "results", names)
        if namespace == "results"
        else (key.facts if key else None for key in map(read_key, store.contents("keys", names)))
    )
    return {name: one.made_at for name, one in zip(names, found, strict=True) if one}


def keys_of(store: Store, kernels: Iterable[Action]) -> list[str]:
    """The names of their loose keys, those of earlier sources too."""
    groups = set(map(key_group, kernels))
    return [name for name in store.names("keys") if name.partition("-")[0] in groups]
