"""Puts compiled keys in the store, outside their slots, once it is sure that the toolkit has not changed."""

import threading
import time
from collections.abc import Callable

from farm.cann.compiler.toolkit import Toolkit
from farm.store.store import Store
from farm.store.tiling_keys import CompiledKey, save_key
from workers.execute.execution import Abandoned

# Of one core. A real toolkit has thousands of files, so one look has to serve many keys.
CPU_SHARE_OF_CHECKS = 0.1
UNSAVED_PER_SLOT = 2


class KeySaver:
    def __init__(self, store: Store, slots: int) -> None:
        self._store = store
        self._unsaved = threading.Semaphore(UNSAVED_PER_SLOT * slots)
        self._looking = threading.Lock()
        self._last_look = self._next_look = 0.0

    def save(self, entry: str, key: CompiledKey, toolkit: Toolkit, free_slot: Callable[[], None]) -> None:
        """The slot is freed first, unless so many keys wait for the store that they could fill the memory."""
        ended = time.monotonic()
        with self._unsaved:
            free_slot()
            if self._has_changed(toolkit, ended):
                raise Abandoned
            save_key(self._store, entry, key)

    def _has_changed(self, toolkit: Toolkit, until: float) -> bool:
        with self._looking:
            if self._last_look > until:
                return toolkit.changed(until=until)
            time.sleep(max(0, self._next_look - time.monotonic()))
            self._last_look, start = time.monotonic(), time.thread_time()
            changed = toolkit.changed()
            self._next_look = time.monotonic() + (time.thread_time() - start) / CPU_SHARE_OF_CHECKS
            return changed
