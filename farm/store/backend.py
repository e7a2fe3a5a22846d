"""What the store needs from the place that holds its bytes."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

from pydantic import BaseModel

# Part of every path and key, so that a later format can lie beside this one.
FORMAT = "v1"
# A value moves in chunks of this size, and a batch of small values is a few chunks at most.
CHUNK_BYTES = 1 << 20
# Ends the key under which a write is listed while it is under way, or after its writer was killed.
UNFINISHED = ".tmp"
# An unfinished write that makes no progress for so long may be removed.
UNFINISHED_SECONDS = 60
# An object in a bucket has no time of last use. One that is used when it is older is copied onto itself.
RENEW_AFTER_SECONDS = 3 * 86400
KEY = re.compile(r"\.?[\w-][\w.-]*")

Namespace = Literal[
    "blobs",
    "results",
    "keys",
    "history",
    "builds",
    "journals",
    "marks",
    "evictions",
    "stats",
    # Only a bucket has these three, and only its local tier has the last.
    "packs",
    "key-packs",
    "history-packs",
    "pack-notes",
]


class Dated(NamedTuple):
    data: bytes
    # On the back end's own clock.
    written_at: float


class BucketLabel(BaseModel):
    """Marks a place in a bucket as a store."""

    version: Literal[1] = 1
    # A bucket that was emptied gets a new one, and so local tiers know that it lacks what they had saved.
    id: str
    # It has results, tiling keys or history outside packs, which cost a request for each miss.
    has_loose_entries: bool


class Room(NamedTuple):
    """In the bytes by which entries are measured."""

    free: int
    total: int


class StoredEntry(NamedTuple):
    key: str
    size: int
    # On the back end's own clock, which is the only one that all hosts share.
    used: float


class ReadableBackend(Protocol):
    """None of this needs the right to write."""

    address: str

    def check_exists(self) -> None:
        """Raises if nothing was ever stored here, as when the place's name is misspelled."""

    def read(self, namespace: Namespace, keys: Sequence[str]) -> Iterator[bytes | None]:
        """The first chunk of each value."""

    def read_rest(self, namespace: Namespace, key: str) -> Iterator[bytes]:
        """What follows a full first chunk. It ends early if the value is removed meanwhile."""

    def has(self, namespace: Namespace, keys: Sequence[str]) -> list[bool]: ...


class Backend(ReadableBackend, Protocol):
    def now(self) -> float:
        """The clock of `StoredEntry.used`. Reading it takes no space, so that a full store can be swept."""

    def read_and_touch(self, namespace: Namespace, keys: Sequence[str]) -> Iterator[bytes | None]: ...

    def write(self, namespace: Namespace, values: Mapping[str, bytes]) -> None:
        """Each value is one chunk at most. It appears whole or not at all, and counts as just used."""

    def write_chunks(self, namespace: Namespace, key: str, chunks: Iterable[bytes]) -> bool:
        """Likewise, for any size. False if chunks were lost on the way, so that nothing was written."""

    def touch(self, namespace: Namespace, keys: Sequence[str]) -> list[bool]:
        """Marks entries as just used, and says which exist."""

    def entries(self, namespace: Namespace) -> list[StoredEntry]: ...

    def room(self) -> Room | None:
        """None unless a build should sweep it to keep it from filling."""

    def remove(
        self, namespace: Namespace, keys: Sequence[str], unless_used_since: float | None = None
    ) -> None: ...
