"""All the toolkits of a worker, which come and go while it runs."""

import time
from collections.abc import Callable, Set
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from farm.cann.compiler.environment import compiler_environment
from farm.errors import FarmError, InputError
from farm.settings import Settings
from farm.system.threads import in_background
from farm.toolkits import NO_COMPILER, listed_scripts
from workers.capabilities import Capabilities
from workers.execute.installation import Installation
from workers.execute.isolation import Isolation
from workers.toolkit_source import ToolkitSource, has_changed, quiet_seconds

# The share of one core for checking all toolkits, each of which has thousands of files.
CHECK_SHARE = 0.01
POLL_SECONDS = 0.05


@dataclass
class _Retired:
    last_needed: float
    # Those that were running when its script went or changed, once they are known.
    builds: Set[str] = frozenset()


class Toolkits:
    def __init__(
        self, settings: Settings, running_builds: Callable[[], Set[str]], *, simulate: bool, embedded: bool
    ) -> None:
        self._settings, self._running_builds = settings, running_builds
        self._isolation, self._is_simulated = Isolation(settings), simulate
        self._own = ToolkitSource(settings, self._isolation, settings.toolkit_env, simulate=simulate)
        self._listed: dict[Path, ToolkitSource] = {}
        # Each has a thread of its own, so that one that hangs delays no other.
        self._looks: dict[ToolkitSource, Future[None]] = {}
        self._served: list[Installation] = []
        self._retired: dict[Installation, _Retired] = {}
        try:
            self._own.serve_at_once()
        except InputError:
            # The oldest of several has been removed. It shows as not served.
            if not settings.toolkits:
                raise
            self._own.latest = self._isolation.installation(
                compiler_environment(None, settings.pass_env), None
            )
        self._follow_listing()
        if embedded:
            for source in self._listed.values():
                source.serve_at_once()
        elif self._listed:
            self._wait_for_first_looks()
        if settings.socs and not (self._own.served or settings.toolkits):
            raise FarmError(NO_COMPILER)

    def look(self) -> Capabilities:
        """New toolkits are read in other threads, so they show in a later call."""
        self._follow_listing()
        # A worker that has never had a toolkit of its own has its others from `toolkits`.
        own = [self._own] if self._own.served or self._own.problem else []
        sources = [*own, *self._listed.values()]
        share = CHECK_SHARE / max(1, len(sources) + len(self._retired))
        self._looks = {source: self._keep_looking(source, share) for source in sources}
        served = list(filter(None, (source.served for source in sources)))
        self._retire([one for one in self._served if one not in served], share)
        self._served = served
        by_toolkit = {one.toolkit.id: one for one in (*self._retired, *reversed(served)) if one.toolkit}
        assert self._own.latest
        return Capabilities(
            self._own.latest,
            dict(sorted(by_toolkit.items())),
            retired=[toolkit for toolkit, one in by_toolkit.items() if one in self._retired],
            unserved={str(one.script or "its environment"): one.problem for one in sources if one.problem},
        )

    def _follow_listing(self) -> None:
        scripts = [] if self._is_simulated else listed_scripts(self._settings)
        self._listed = {
            script: self._listed.get(script) or ToolkitSource(self._settings, self._isolation, script)
            for script in scripts
            if script != self._own.script
        }

    def _keep_looking(self, source: ToolkitSource, share: float) -> Future[None]:
        if last := self._looks.get(source):
            if not last.done():
                return last
            last.result()
        return in_background(partial(source.look, share))

    def _retire(self, withdrawn: list[Installation], share: float) -> None:
        """A build that has begun with a toolkit keeps it, for as long as the files are as they were."""
        now = time.monotonic()
        self._retired |= {one: _Retired(now) for one in withdrawn}
        self._retired = {one: kept for one, kept in self._retired.items() if not has_changed(one, share)}
        try:
            running = self._running_builds() if self._retired else set()
        except FarmError:
            running = None
        for one, kept in list(self._retired.items()):
            kept.builds = kept.builds or running or set()
            if running is None or running & kept.builds:
                kept.last_needed = now
            # After Redis has restarted empty, the builds take a while to show again.
            elif now > kept.last_needed + self._settings.worker_grace:
                del self._retired[one]

    def _wait_for_first_looks(self) -> None:
        """A build that found the worker without them would fail. Only a new installation takes long."""
        deadline = time.monotonic() + 1.5 * quiet_seconds(self._settings)
        while any(source.is_changing for source in self._listed.values()) and time.monotonic() < deadline:
            self.look()
            time.sleep(POLL_SECONDS)
