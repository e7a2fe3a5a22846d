"""Puts compiled keys in the store, outside their slots, once it is sure that the toolkit has not changed."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from farm.cann.compiler.toolkit import Toolkit
from farm.errors import FarmError
from farm.store.store import Store
from farm.store.tiling_keys import CompiledKey, save_keys
from farm.system.content import size_of
from workers.execute.execution import Abandoned

# The share of one core for checking the toolkit. It has thousands of files, so a check serves many keys.
TOOLKIT_CHECK_SHARE = 0.02
MAX_UNSAVED_BYTES = 64 << 20


class _Unsaved(NamedTuple):
    store: Store
    entry: str
    key: CompiledKey
    toolkit: Toolkit
    ended: float
    then: Callable[[Exception | None], None]


class KeySaver:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        # Oldest first.
        self._keys: list[_Unsaved] = []
        self._bytes = 0
        # Somebody waits for the keys that had ended by this time.
        self._urgent_until = 0.0
        threading.Thread(target=self._save_forever, name="saver", daemon=True).start()

    def wait_for_room(self) -> None:
        if self._bytes > MAX_UNSAVED_BYTES:
            self.flush(time.monotonic())

    def add(
        self,
        store: Store,
        entry: str,
        key: CompiledKey,
        toolkit: Toolkit,
        then: Callable[[Exception | None], None],
    ) -> None:
        with self._changed:
            self._keys.append(_Unsaved(store, entry, key, toolkit, time.monotonic(), then))
            self._bytes += size_of(key.object)
            if len(self._keys) == 1:
                self._changed.notify_all()

    def hurry(self, until: float) -> None:
        """The keys that had ended by then wait for no more. A check that began later still serves them."""
        with self._changed:
            self._urgent_until = max(self._urgent_until, until)
            self._changed.notify_all()

    def flush(self, until: float) -> None:
        self.hurry(until)
        with self._changed:
            self._changed.wait_for(lambda: not self._keys or self._keys[0].ended > until)

    def _save_forever(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._keys)
                is_urgent = self._changed.wait_for(
                    lambda: self._keys[0].ended <= self._urgent_until,
                    self._keys[0].toolkit.digests.seconds_until_due(TOOLKIT_CHECK_SHARE),
                )
                keys = [key for key in self._keys if not is_urgent or key.ended <= self._urgent_until]
            is_stale = [key.toolkit.changed(until=key.ended) for key in keys]
            sound = [key for key, stale in zip(keys, is_stale, strict=True) if not stale]
            errors = {store: _save(store, sound) for store in {key.store for key in sound}}
            for key, stale in zip(keys, is_stale, strict=True):
                key.then(Abandoned() if stale else errors[key.store])
            with self._changed:
                del self._keys[: len(keys)]
                self._bytes -= sum(size_of(key.key.object) for key in keys)
                self._changed.notify_all()


def _save(store: Store, keys: Sequence[_Unsaved]) -> Exception | None:
    try:
        save_keys(store, {key.entry: key.key for key in keys if key.store is store})
    except (FarmError, OSError) as error:
        return error
    return None
