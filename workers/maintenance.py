"""A worker's slow tasks of maintenance, kept off the thread that renews its leases."""

import itertools
import threading
import time
from collections.abc import Set
from dataclasses import replace

from farm.errors import FarmError
from farm.services import Services
from farm.system.logging import log
from farm.upkeep import sweep_tiers
from workers.capabilities import Capabilities
from workers.probes import PROBE_EVERY_SECONDS, failed_probes
from workers.scratch import Scratch
from workers.toolkits import Toolkits

RENEW_SCRATCH_EVERY_TICKS = 30
SWEEP_EVERY_TICKS = 600


class Maintenance:
    def __init__(self, services: Services, *, simulate: bool, embedded: bool) -> None:
        self._settings = services.settings
        self._services = Services(self._settings.impatient(), is_embedded=embedded)
        self._toolkits = Toolkits(self._settings, self._running_builds, simulate=simulate, embedded=embedded)
        self._failed_probes: dict[str, str] = {}
        self._next_probe = 0.0
        self.capabilities = self._look()

    def start(self, scratch: Scratch) -> None:
        def forever() -> None:
            for ticks in itertools.count(1):
                time.sleep(self._settings.tick)
                try:
                    if ticks % RENEW_SCRATCH_EVERY_TICKS == 0:
                        scratch.renew()
                    self.capabilities = self._look()
                except (FarmError, OSError) as error:
                    log.warning("upkeep_failed", cause=str(error))

        def sweep_forever() -> None:
            while True:
                time.sleep(SWEEP_EVERY_TICKS * self._settings.tick)
                try:
                    sweep_tiers(self._services)
                except (FarmError, OSError) as error:
                    log.warning("upkeep_failed", cause=str(error))

        threading.Thread(target=forever, name="maintenance", daemon=True).start()
        if self._services.is_remote and self._services.bucket:
            threading.Thread(target=sweep_forever, name="sweeping", daemon=True).start()

    def _look(self) -> Capabilities:
        found = self._toolkits.look()
        if time.monotonic() >= self._next_probe:
            # A probe may need the driver's libraries, which a toolkit's script puts on the search path.
            usual = (
                found.default
                if found.default.toolkit
                else next(iter(found.by_toolkit.values()), found.default)
            )
            self._failed_probes = failed_probes(self._settings, usual.env)
            self._next_probe = time.monotonic() + PROBE_EVERY_SECONDS
        return replace(found, failed_probes=self._failed_probes)

    def _running_builds(self) -> Set[str]:
        return {build.id for build in self._services.journals.running()}
