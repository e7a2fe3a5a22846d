"""Makes room on the scratch disk, stops a step that fills it, and remembers when it was full."""

import contextlib
import threading
import time
from pathlib import Path

from farm.system import host
from farm.system.logging import log
from farm.system.process import Supervisor
from workers.execute.input_cache import InputCache
from workers.execute.run_folders import RunFolder, RunFolders

NEARLY_FULL_BYTES = 1 << 20
# In this time a quick disk takes less than the default min_free_disk.
LOOK_SECONDS = 0.1
# The share of one core for measuring what the steps have written.
MEASURING_SHARE = 0.1


class ScratchDisk:
    def __init__(
        self, scratch: Path, min_free: int, cache: InputCache, folders: RunFolders, supervisor: Supervisor
    ) -> None:
        self._scratch, self._min_free = scratch, max(min_free, NEARLY_FULL_BYTES)
        self._cache, self._folders, self._supervisor = cache, folders, supervisor
        self._last_full = self._last_stop = -1.0
        self._making_room = threading.Lock()

    def start(self) -> None:
        def forever() -> None:
            while True:
                began = time.thread_time()
                with contextlib.suppress(OSError):
                    self.look()
                time.sleep(max(LOOK_SECONDS, (time.thread_time() - began) / MEASURING_SHARE))

        threading.Thread(target=forever, name="disk", daemon=True).start()

    def look(self) -> None:
        if self._free() < self._min_free:
            self.make_room()

    def make_room(self) -> None:
        with self._making_room:
            self._free()
            self._cache.clear()
            self._folders.remove_spares()
            if (free := self._free()) < self._min_free:
                self._stop_largest(free)

    def was_full(self, since: float) -> bool:
        """Whether the disk has been full after that monotonic time, even if it has room now."""
        self.look()
        return self._last_full >= since

    def was_filled_by_another(self, folder: RunFolder, since: float) -> bool:
        return self.was_full(since) and self._last_stop >= since and not folder.bytes_when_stopped

    def _free(self) -> int:
        if (free := host.free_disk(self._scratch)) < NEARLY_FULL_BYTES:
            self._last_full = time.monotonic()
        return free

    def _stop_largest(self, free: int) -> None:
        """Stops the step that has written most, if the steps have taken the room."""
        # A stopped one stays the largest until its folder is removed.
        written = {
            folder: max(folder.bytes_when_stopped, folder.bytes_written())
            for folder in set(self._folders.in_use)
        }
        if (total := sum(written.values())) <= free or total + free < self._min_free:
            return
        largest, self._last_stop = max(written, key=written.__getitem__), time.monotonic()
        if not largest.bytes_when_stopped:
            log.warning("disk_filled_by_step", folder=str(largest.path), bytes=written[largest])
        largest.bytes_when_stopped = written[largest]
        for watch in set(largest.watches):
            watch.stopped = True
        self._supervisor.enforce()
