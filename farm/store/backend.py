"""What the store needs from the place that holds its bytes."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

# Part of every path and key, so that a later format can lie beside this one.
FORMAT = "v1"
# A value moves in chunks of this size, and a batch of small values is a few chunks at most.
CHUNK_BYTES = 1 << 20
# Ends the key under which a write is listed while it is under way, or after its writer was killed.
UNFINISHED = ".tmp"
# An unfinished write that makes no progress for so long may be removed.
UNFINISHED_SECONDS = 60
KEY = re.compile(r"\.?[\w-][\w.-]*")

Namespace = Literal["blobs", "results", "keys", "history", "builds", "journals", "marks"]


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

    def remove(
        self, namespace: Namespace, keys: Sequence[str], unless_used_since: float | None = None
    ) -> None: ...
