"""Makes room on the scratch disk, stops a step that fills it, and remembers when it was full."""

import contextlib
import os
import sys
import threading
import time
from pathlib import Path

from farm.system.logging import log
from farm.system.process import Supervisor
from workers.execute.input_cache import InputCache
from workers.execute.run_folders import Room, RunFolder, RunFolders

NEARLY_FULL = Room(bytes=1 << 20, files=100)
MIN_FREE_FILES = 1000
# In this time a quick disk takes less than the default min_free_disk.
LOOK_SECONDS = 0.1
# The share of one core for measuring what the steps have written.
MEASURING_SHARE = 0.1


class ScratchDisk:
    def __init__(
        self, scratch: Path, min_free: int, cache: InputCache, folders: RunFolders, supervisor: Supervisor
    ) -> None:
        self._scratch, self._min_free = scratch, Room(max(min_free, NEARLY_FULL.bytes), MIN_FREE_FILES)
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
        if _is_short(self._free(), self._min_free):
            self.make_room()

    def make_room(self) -> None:
        with self._making_room:
            self._free()
            self._cache.clear()
            self._folders.remove_spares()
            if _is_short(free := self._free(), self._min_free):
                self._stop_largest(free)

    def was_full(self, since: float) -> bool:
        """Whether the disk has been full after that monotonic time, even if it has room now."""
        self.look()
        return self._last_full >= since

    def was_filled_by_another(self, folder: RunFolder, since: float) -> bool:
        return self.was_full(since) and self._last_stop >= since and not folder.when_stopped

    def _free(self) -> Room:
        disk = os.statvfs(self._scratch)
        # Some file systems have no limit on files, and report none as free.
        free = Room(disk.f_bavail * disk.f_frsize, disk.f_favail if disk.f_files else sys.maxsize)
        if _is_short(free, NEARLY_FULL):
            self._last_full = time.monotonic()
        return free

    def _stop_largest(self, free: Room) -> None:
        """Stops the step that has written most of what is short, if the steps have taken that room."""
        short = Room._fields.index("bytes" if free.bytes < self._min_free.bytes else "files")
        written = self._written()
        total = sum(room[short] for room in written.values())
        if total <= free[short] or total + free[short] < self._min_free[short]:
            return
        largest, self._last_stop = max(written, key=lambda folder: written[folder][short]), time.monotonic()
        if not largest.when_stopped:
            log.warning("disk_filled_by_step", folder=str(largest.path), **written[largest]._asdict())
        largest.when_stopped = written[largest]
        for watch in set(largest.watches):
            watch.stopped = True
        self._supervisor.enforce()

    def _written(self) -> dict[RunFolder, Room]:
        deleted, written = self._supervisor.deleted_bytes(self._scratch.stat().st_dev), {}
        for folder in set(self._folders.in_use):
            # A stopped one stays the largest until its folder is removed.
            room = folder.when_stopped or folder.written()
            hidden = 0 if folder.when_stopped else sum(deleted.get(watch, 0) for watch in set(folder.watches))
            written[folder] = Room(room.bytes + hidden, room.files)
        return written


def _is_short(free: Room, least: Room) -> bool:
    return free.bytes < least.bytes or free.files < least.files
