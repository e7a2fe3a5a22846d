"""Observes whether a compile opened a file in the folders of its tiling library. In doubt, it did."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from inotify_simple import INotify, flags

from farm.system.logging import log


class OpenWatcher:
    """Watches folders, not files, so that one watch serves all the names of a library."""

    def __init__(self, scratch: Path) -> None:
        self._lock = threading.Lock()
        self._opened: dict[int, bool] = {}
        self.works = True
        try:
            # One for the whole worker, since closing one takes longer than a sandbox does.
            self._inotify = INotify(nonblocking=True)
            self.works = self._sees_a_file_opened(scratch)
        except OSError:
            self.works = False
        if not self.works:
            log.warning("opens_unobservable", effect="every kernel is assumed to use the tiling library")

    @contextlib.contextmanager
    def watching(self, folders: Iterable[Path]) -> Iterator[Callable[[], bool]]:
        """Yields a function that says whether anything in the folders has been opened."""
        watches: list[int] = []
        blind = not self.works
        with self._lock:
            try:
                for folder in () if blind else set(folders):
                    watches.append(self._inotify.add_watch(folder, flags.OPEN))
                    self._opened[watches[-1]] = False
            except OSError as error:
                log.warning("watch_failed", cause=error.strerror, fix="raise fs.inotify.max_user_watches")
                blind = True
        try:
            yield lambda: blind or self._any_opened(watches)
        finally:
            with self._lock:
                for watch in watches:
                    del self._opened[watch]
                    with contextlib.suppress(OSError):
                        self._inotify.rm_watch(watch)

    def _any_opened(self, watches: list[int]) -> bool:
        with self._lock:
            for event in self._inotify.read(timeout=0):
                if event.mask & flags.Q_OVERFLOW:
                    self._opened = dict.fromkeys(self._opened, True)
                elif event.wd in self._opened and not event.mask & flags.ISDIR:
                    self._opened[event.wd] = True
            return any(self._opened[watch] for watch in watches)

    def _sees_a_file_opened(self, scratch: Path) -> bool:
        """Some file systems and container runtimes accept a watch and then report nothing."""
        probe = scratch / "watched/probe"
        probe.parent.mkdir()
        probe.touch()
        with self.watching([probe.parent]) as opened:
            probe.read_bytes()
            return opened()
