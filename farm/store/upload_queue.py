"""Runs uploads to a bucket in the background. One that fails is tried again later, and never raises."""

import threading
import time
from collections.abc import Callable, Hashable
from typing import NamedTuple

from farm.errors import FarmError
from farm.system.crashes import as_farm_error
from farm.system.retrying import Unavailable

UPLOADS_AT_ONCE = 6
PAUSE_SECONDS = 60


class Upload(NamedTuple):
    call: Callable[[], object]
    # What is not saved if it fails: a kind, as in "the results of", and a name. Both may be empty.
    kind: str = ""
    name: str = ""
    # False if the bucket is known to have it, so that it would only have been renewed.
    is_needed: Callable[[], bool] = lambda: True


class UploadQueue:
    def __init__(self, warn: Callable[[FarmError], None]) -> None:
        """`warn` hears of the first failure after each pause."""
        self._warn = warn
        self._failure: FarmError | None = None
        self._changed = threading.Condition()
        # Each by what it writes to. An upload replaces an earlier one to that place, which it must cover.
        self._waiting: dict[Hashable, Upload] = {}
        self._running: dict[Hashable, Upload] = {}
        self._failed: dict[Hashable, Upload] = {}
        self._threads, self._retries = 0, True
        self._paused_until = self._retry_at = 0.0

    @property
    def unfinished(self) -> list[Upload]:
        with self._changed:
            return list((self._failed | self._running | self._waiting).values())

    def add(self, place: Hashable, upload: Upload) -> None:
        with self._changed:
            self._failed.pop(place, None)
            self._waiting[place] = upload
            self.retry_if_due()

    def retry_if_due(self) -> None:
        with self._changed:
            if self._failed and self._retries and time.monotonic() >= self._retry_at:
                self._retry()
            self._start()

    def wait_for(self, place: Hashable) -> FarmError | None:
        """Until it has been tried, or the bucket is known to be away. Returns why it is not saved."""
        with self._changed:
            while place in self._running or self._will_start(place):
                if place not in self._running:
                    # It may have been added during a pause that has ended since.
                    self._start()
                self._changed.wait()
            return self._failure if place in self._failed or place in self._waiting else None

    def finish(self, patience: float) -> bool:
        """Says whether nothing runs any more."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._threads, patience)

    def try_again(self) -> None:
        with self._changed:
            self._retry()
            self._start()

    def drop_waiting(self) -> None:
        """Those that have not started count as failed, and none is tried again."""
        with self._changed:
            self._failed, self._waiting, self._retries = self._failed | self._waiting, {}, False

    def _retry(self) -> None:
        self._waiting, self._failed, self._paused_until = self._failed | self._waiting, {}, 0

    def _will_start(self, place: Hashable) -> bool:
        return place in self._waiting and time.monotonic() >= self._paused_until

    def _start(self) -> None:
        if time.monotonic() >= self._paused_until:
            for _ in range(min(len(self._waiting), UPLOADS_AT_ONCE - self._threads)):
                self._threads += 1
                threading.Thread(target=self._run, name="upload", daemon=True).start()

    def _run(self) -> None:
        while taken := self._take():
            place, upload = taken
            failure = None
            try:
                upload.call()
            except Exception as error:
                failure = as_farm_error(error)
            with self._changed:
                del self._running[place]
                if failure:
                    self._note(failure, place, upload)
                self._changed.notify_all()

    def _take(self) -> tuple[Hashable, Upload] | None:
        with self._changed:
            for place in self._waiting:
                if place not in self._running and self._will_start(place):
                    self._running[place] = self._waiting.pop(place)
                    return place, self._running[place]
            self._threads -= 1
            self._changed.notify_all()
            return None

    def _note(self, failure: FarmError, place: Hashable, upload: Upload) -> None:
        self._failure = failure
        if place not in self._waiting:
            self._failed[place] = upload
        if time.monotonic() >= self._retry_at:
            self._warn(failure)
            self._retry_at = time.monotonic() + PAUSE_SECONDS
        if isinstance(failure, Unavailable):
            # Each of the others would take as long to fail.
            self._paused_until = self._retry_at = time.monotonic() + PAUSE_SECONDS
