"""A worker's slow tasks of maintenance, kept off the thread that renews its leases."""

import itertools
import threading
import time
from dataclasses import replace

from farm.cann.compiler.toolkit import Toolkit
from farm.errors import FarmError
from farm.services import NO_COMPILER
from farm.settings import Settings
from farm.system.logging import log
from workers.capabilities import Capabilities, probe_capabilities
from workers.execute.runner import Runner
from workers.scratch import Scratch

# Labels come and go, as when a device fails.
PROBE_EVERY_SECONDS = 300
RENEW_SCRATCH_EVERY_TICKS = 30
# The share of one core for checking the toolkit, which has thousands of files.
TOOLKIT_CHECK_SHARE = 0.01


class Maintenance:
    def __init__(self, settings: Settings, *, simulate: bool) -> None:
        self._settings = settings
        self._simulate = simulate
        self._space_wanted = threading.Event()
        self._probed = time.monotonic()
        self.capabilities: Capabilities = probe_capabilities(settings, simulate=simulate)
        if settings.socs and not self.capabilities.toolkit:
            raise FarmError(NO_COMPILER)

    def start(self, runner: Runner, scratch: Scratch) -> None:
        def forever() -> None:
            for ticks in itertools.count(1):
                time.sleep(self._settings.tick)
                try:
                    if ticks % RENEW_SCRATCH_EVERY_TICKS == 0:
                        scratch.renew()
                    self._follow_capabilities()
                    self._make_space(runner)
                except (FarmError, OSError) as error:
                    log.warning("upkeep_failed", cause=str(error))

        threading.Thread(target=forever, name="maintenance", daemon=True).start()

    def ask_for_space(self) -> None:
        self._space_wanted.set()

    def _make_space(self, runner: Runner) -> None:
        runner.workplace.disk.look()
        if self._space_wanted.is_set():
            self._space_wanted.clear()
            runner.make_space()

    def _follow_capabilities(self) -> None:
        toolkit = self.capabilities.toolkit
        changed = _has_changed(toolkit) if toolkit else bool(self._settings.socs)
        if not changed and time.monotonic() - self._probed < PROBE_EVERY_SECONDS:
            return
        if changed and toolkit:
            log.warning("toolkit_changed", was=toolkit.id)
            # Until the new one is known, which may take a while or fail, none is on offer.
            self.capabilities = self.capabilities.without_toolkit()
        self._probed = time.monotonic()
        probed = probe_capabilities(self._settings, simulate=self._simulate)
        if changed or probed.tags != self.capabilities.tags:
            same = not changed and toolkit and probed.toolkit and probed.toolkit.id == toolkit.id
            self.capabilities = replace(probed, toolkit=toolkit) if same else probed


def _has_changed(toolkit: Toolkit) -> bool:
    return toolkit.changed(until=0 if toolkit.digests.seconds_until_due(TOOLKIT_CHECK_SHARE) else None)
