"""Compiled tiling keys. Each entry stands alone: a line of JSON, and then the object."""

from collections.abc import Collection, Iterator, Sequence
from typing import Literal, NamedTuple

from pydantic import BaseModel, ValidationError

from farm.store.store import BLOBS_PER_READ, Store


class KeyFacts(BaseModel):
    version: Literal[1] = 1
    log: str
    seconds: float
    memory: int


class CompiledKey(NamedTuple):
    facts: KeyFacts
    object: bytes


def save_key(store: Store, name: str, key: CompiledKey) -> None:
    store.save("keys", {name: b"%b\n%b" % (key.facts.model_dump_json().encode(), key.object)})


def find_keys(store: Store, names: Sequence[str]) -> Iterator[tuple[str, CompiledKey]]:
    """Those that the store has, a few at a time. They are marked as used."""
    present = [name for name, found in zip(names, store.backend.touch("keys", names), strict=True) if found]
    for start in range(0, len(present), BLOBS_PER_READ):
        batch = present[start : start + BLOBS_PER_READ]
        for name, entry in zip(batch, store.load("keys", batch), strict=True):
            line, _, data = (entry or b"").partition(b"\n")
            try:
                facts = KeyFacts.model_validate_json(line)
            except ValidationError:
                # It has just been removed, or a later release wrote it.
                continue
            yield name, CompiledKey(facts, data)


def delete_key_groups(store: Store, groups: Collection[str]) -> int:
    """An entry's name is its group, a hyphen and a digest. Returns how many were removed."""
    names = [entry.key for entry in store.backend.entries("keys") if entry.key.partition("-")[0] in groups]
    store.backend.remove("keys", names)
    return len(names)
