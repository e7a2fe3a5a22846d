"""What the store needs from the place that holds its bytes."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

# Part of every path and key, so that a later format can lie beside this one.
FORMAT = "v1"

Namespace = Literal["blobs", "results", "keys", "history", "builds", "journals", "marks"]


class StoredEntry(NamedTuple):
    key: str
    size: int
    # On the back end's own clock, which is the only one that all hosts share.
    used: float


class Backend(Protocol):
    address: str

    def now(self) -> float:
        """The clock of `StoredEntry.used`. Reading it takes no space, so that a full store can be swept."""

    def read(self, namespace: Namespace, keys: Sequence[str]) -> list[bytes | None]: ...

    def write(self, namespace: Namespace, values: Mapping[str, bytes]) -> None:
        """Each value appears whole or not at all, and counts as just used."""

    def touch(self, namespace: Namespace, keys: Sequence[str]) -> list[bool]:
        """Marks entries as just used, and says which exist."""

    def entries(self, namespace: Namespace) -> list[StoredEntry]: ...

    def remove(
        self, namespace: Namespace, keys: Sequence[str], unless_used_since: float | None = None
    ) -> None: ...
