"""One kernel's tiling keys in the caches: it finds them, and has them saved in a bucket as one pack."""

import time
from collections.abc import Iterable, Iterator
from functools import cached_property, partial

from farm.action import Action
from farm.cann.key_actions import key_pack_of
from farm.store.key_lookup import FoundKey, KeyLookup
from farm.store.pack_notes import note_keys
from farm.store.tiling_keys import CompiledKey, save_keys
from farm.store.upload_queue import Upload
from farm.system.logging import log
from farm.system.retrying import tolerating
from workers.execute.execution import Execution

# If its worker dies, a kernel on a farm loses no more of its keys than it compiles in this time.
SAVE_EVERY_SECONDS = 120


class KeyPack:
    def __init__(self, execution: Execution, action: Action) -> None:
        self._execution, self._action, self._workplace = execution, action, execution.workplace
        self._own = self._workplace.caches.own
        # The `made_at` of each key that the kernel has used.
        self._members: dict[str, float] = {}
        self._has_doubts = False
        self._saved_at = time.monotonic()

    @cached_property
    def name(self) -> str:
        return key_pack_of(self._action, self._workplace.inputs(self._action.inputs))

    def find(self, names: Iterable[str]) -> Iterator[FoundKey]:
        oldest = self._execution.keys_made_at
        for name, key, source in self._lookup.find(names):
            self._members[name] = made_at = key.facts.made_at
            oldest[key.facts.worker] = min(oldest.get(key.facts.worker, made_at), made_at)
            yield name, key, source

    def note_saved(self, name: str, key: CompiledKey) -> None:
        """It is in the nearest store."""
        self._members[name] = key.facts.made_at
        if time.monotonic() > self._saved_at + SAVE_EVERY_SECONDS:
            self.save()

    def note_fetched(self, name: str, key: CompiledKey) -> None:
        """Another worker has put it in the store that carries the farm's files."""
        if self._own is not self._workplace.store:
            with tolerating("A tiling key was not kept", self._warn):
                save_keys(self._own, {name: key})
        self.note_saved(name, key)

    def discard(self, names: list[str]) -> None:
        with tolerating("Doubtful tiling keys stay in the cache", self._warn):
            self._own.backend.remove("keys", names)
        self._members = {name: self._members[name] for name in self._members.keys() - set(names)}
        self._has_doubts, self._execution.keys_made_at = True, {}

    def save(self) -> None:
        """Without a farm, the note is all, and the submitter uploads the pack."""
        self._saved_at, uploads = time.monotonic(), self._workplace.uploads
        if self._workplace.caches.sources.bucket and (self._members or self._has_doubts):
            with tolerating("Tiling keys were not saved", self._warn):
                note_keys(self._own, self.name, dict(self._members), replaces=self._has_doubts)
            if uploads:
                uploads.queue.add(self.name, Upload(partial(uploads.writer.save_keys, self._own, self.name)))

    @cached_property
    def _lookup(self) -> KeyLookup:
        caches = self._workplace.caches
        evictions = caches.evictions.on_worker(self._action, dict(self._execution.ticket.evictions))
        return KeyLookup(caches, self.name, evictions, self._workplace.scratch)

    def _warn(self, text: str) -> None:
        log.warning("key_not_cached", name=self._action.name, cause=text)
