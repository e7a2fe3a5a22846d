"""Tells sweeps what the running builds need. Each build has these marks:

<build>.began        written once
<build>.alive        renewed each tick
<build>.needs-<n>    lists of the digests that it has used
<build>.listed       the number of those lists, written whenever they are up to date
"""

import threading
from collections.abc import Iterable
from typing import NamedTuple

from farm.store.store import Store

SILENT_BUILD_SECONDS = 600
# A worker stores its files a little before the build hears of them.
UNHEARD_SECONDS = 2
DIGEST_START = 16
DIGESTS_PER_LIST = 1000


class Pin:
    def __init__(self, records: Store, build: str) -> None:
        self._records, self._build = records, build
        self._known: set[str] = set()
        self._last_list: list[str] = []
        self._has_news = False
        self._marks = {f"{build}.began": b"", f"{build}.alive": b"", f"{build}.listed": b"0"}
        self._lists = self._full_lists = 0
        self._is_released = False
        self._saving = threading.Lock()

    def add(self, digests: Iterable[str]) -> None:
        """Any thread may call this, but not during `save`."""
        if new := {digest[:DIGEST_START] for digest in digests} - self._known:
            self._known |= new
            self._last_list += new
            self._has_news = True

    def save(self) -> None:
        """Writes the lists and marks them as up to date. All that the build has heard of must be added."""
        with self._saving:
            if self._has_news:
                marks = {f"{self._build}.needs-{self._full_lists}": " ".join(self._last_list).encode()}
                self._records.save("marks", marks)
                self._marks, self._lists, self._has_news = self._marks | marks, self._full_lists + 1, False
                if len(self._last_list) >= DIGESTS_PER_LIST:
                    self._full_lists, self._last_list = self._lists, []
            self._marks |= (listed := {f"{self._build}.listed": b"%d" % self._lists})
            self._records.save("marks", listed)

    def renew(self) -> None:
        """Marks the build as alive, and writes all its marks again if they are lost. It is thread-safe."""
        with self._saving:
            if (
                not self._is_released
                and not self._records.backend.touch("marks", [f"{self._build}.alive"])[0]
            ):
                self._records.save("marks", self._marks)

    def release(self) -> None:
        with self._saving:
            self._is_released = True
            self._records.backend.remove("marks", list(self._marks))


class Needed(NamedTuple):
    builds: set[str]
    digests: set[str]
    # What was used within so many seconds may be needed too, and not be listed yet.
    seconds: float
    # The age of the oldest build. Results are tiny, so all that were used since it began stay, unlisted.
    seconds_for_results: float

    def includes(self, key: str) -> bool:
        return key[:DIGEST_START] in self.digests or key.partition(".")[0] in self.builds


def needed_by_running_builds(records: Store, now: float) -> Needed:
    """What a sweep must spare. It removes the marks of killed builds. `now` is on the clock of `records`."""
    used = {entry.key: entry.used for entry in records.backend.entries("marks")}
    owners = {key: key.partition(".")[0] for key in used if "." in key}
    builds = {key.removesuffix(".listed") for key in used if key.endswith(".listed")}
    running = {build for build in builds if now - used.get(f"{build}.alive", 0) < SILENT_BUILD_SECONDS}
    over = [key for key, build in owners.items() if build not in running]
    records.backend.remove("marks", over, unless_used_since=now - SILENT_BUILD_SECONDS)
    digests: set[str] = set()
    since = oldest = now
    for build in running:
        (count,) = records.load("marks", [f"{build}.listed"])
        lists = records.load("marks", [f"{build}.needs-{number}" for number in range(int(count or 0))])
        digests.update(*(text.decode().split() for text in lists if text))
        # If a list is lost, all that was used since the build began stays.
        listed = 0 if None in lists else used[f"{build}.listed"] - UNHEARD_SECONDS
        began = used.get(f"{build}.began", used[f"{build}.alive"])
        since, oldest = min(since, max(listed, began)), min(oldest, began)
    return Needed(running, digests, now - since, now - oldest)
