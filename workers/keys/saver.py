"""Puts compiled keys in the store, outside their slots, once it is sure that the toolkit has not changed."""

import threading
import time
from collections.abc import Callable

from farm.cann.compiler.toolkit import Toolkit
from farm.store.store import Store
from farm.store.tiling_keys import CompiledKey, save_key
from farm.system.throttle import CpuThrottle
from workers.execute.execution import Abandoned

# The share of one core for checking the toolkit. It has thousands of files, so a check serves many keys.
TOOLKIT_CHECK_SHARE = 0.1
UNSAVED_PER_SLOT = 2


class KeySaver:
    def __init__(self, store: Store, slots: int) -> None:
        self._store = store
        self._unsaved = threading.Semaphore(UNSAVED_PER_SLOT * slots)
        self._looking = threading.Lock()
        self._throttle = CpuThrottle(TOOLKIT_CHECK_SHARE)
        self._last_look = 0.0

    def save(self, entry: str, key: CompiledKey, toolkit: Toolkit, free_slot: Callable[[], None]) -> None:
        """Frees the slot and saves the key. The slot stays taken while too many keys wait in memory."""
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
            time.sleep(self._throttle.seconds_until_due)
            self._last_look = time.monotonic()
            with self._throttle.running():
                return toolkit.changed()
