"""Whether the scratch disk has been full, even if room has been made since."""

import time
from pathlib import Path

from farm.system import host

NEARLY_FULL_BYTES = 1 << 20


class ScratchDisk:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._last_full = -1.0

    def look(self) -> None:
        """For each tick, and for before the worker frees anything."""
        if host.free_disk(self._folder) < NEARLY_FULL_BYTES:
            self._last_full = time.monotonic()

    def was_full(self, since: float) -> bool:
        self.look()
        return self._last_full >= since
