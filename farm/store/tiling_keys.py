"""Compiled tiling keys. Each entry stands alone: a line of JSON, and then the object."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, ValidationError

from farm.store.reader import MissingBlob, StoreReader
from farm.store.store import Store
from farm.system.content import Content, private_copy, split_first_line, with_first_line


class KeyFacts(BaseModel):
    version: Literal[1] = 1
    log: str
    seconds: float
    memory: int


class CompiledKey(NamedTuple):
    facts: KeyFacts
    object: Content


def save_key(store: Store, name: str, key: CompiledKey) -> None:
    store.save("keys", {name: with_first_line(key.facts.model_dump_json().encode(), key.object)})


def find_keys(store: StoreReader, names: Sequence[str], scratch: Path) -> Iterator[CompiledKey | None]:
    """They are marked as used. A large object is checked, and lies in `scratch` for as long as it is held."""
    for entry in store.contents("keys", names, as_use=True):
        try:
            line, data = split_first_line(entry or b"")
            key = (
                CompiledKey(KeyFacts.model_validate_json(line), private_copy(data, scratch)) if line else None
            )
        except (ValidationError, MissingBlob):
            # A later release wrote it, or it is corrupt.
            key = None
        yield key


def delete_key_groups(store: Store, groups: Collection[str]) -> int:
    """An entry's name is its group, a hyphen and a digest. Returns how many were removed."""
    names = [entry.key for entry in store.backend.entries("keys") if entry.key.partition("-")[0] in groups]
    store.backend.remove("keys", names)
    return len(names)
