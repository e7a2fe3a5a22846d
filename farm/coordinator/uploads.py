"""Sends actions and their inputs from the snapshot to the store, each once."""

from collections.abc import Iterable

from farm.action import Action, Inputs
from farm.store.snapshot import Snapshot
from farm.store.store import Store

BATCH_BYTES = 8 << 20


class Uploads:
    def __init__(self, snapshot: Snapshot, store: Store) -> None:
        self._snapshot = snapshot
        self._store = store
        self._sent: set[str] = set()

    def doubt(self) -> None:
        """The store has lost something, so all is checked again."""
        self._sent.clear()

    def send(self, actions: Iterable[Action]) -> None:
        wanted: set[str] = set()
        for action in actions:
            wanted.update([self._snapshot.add(action.encode()), *action.watched.values()])
            if action.inputs not in wanted and action.inputs not in self._sent:
                inputs = Inputs.model_validate_json(self._snapshot.read(action.inputs))
                wanted.update([action.inputs, *(file.digest for file in inputs.files.values())])
        batch: dict[str, bytes] = {}
        size = 0
        # What the snapshot lacks is an earlier step's output. If that is gone too, the worker will say so.
        for digest in filter(self._snapshot.__contains__, self._store.missing(wanted - self._sent)):
            batch[digest] = self._snapshot.read(digest)
            size += len(batch[digest])
            if size > BATCH_BYTES:
                self._store.save("blobs", batch)
                batch, size = {}, 0
        self._store.save("blobs", batch)
        self._sent |= wanted
