"""Compiled tiling keys. Each entry stands alone: a line of JSON, and then the object."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, ValidationError

from farm.action import Action, digest_of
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


def key_group(kernel: Action) -> str:
    """An entry's name is this, a hyphen and a digest. So a kernel's keys can be found, however old."""
    socs = [arg for arg in kernel.args if arg.startswith("--soc_version=")]
    return digest_of(" ".join([kernel.name, *socs]).encode())[:16]


class StoredKeys:
    """The tiling keys that a store had when this was made."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._groups: dict[str, list[str]] = defaultdict(list)
        for entry in store.backend.entries("keys"):
            self._groups[entry.key.partition("-")[0]].append(entry.key)

    def remove_those_of(self, kernels: Iterable[Action]) -> int:
        """Returns how many there were."""
        names = [name for kernel in kernels for name in self._groups.pop(key_group(kernel), [])]
        self._store.backend.remove("keys", names)
        return len(names)
