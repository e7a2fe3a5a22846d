"""Follows one environment script, and serves its toolkit for as long as that is whole and unchanged."""

import time

from farm.cann.compiler.environment import compiler_environment
from farm.cann.compiler.file_digests import stamps_within
from farm.cann.compiler.toolkit import UNKNOWN_VERSION, toolkit_homes
from farm.errors import FarmError
from farm.settings import Settings
from farm.system.files import Stamp, stamp
from farm.system.logging import log
from farm.toolkits import Script, toolkit_of
from workers.execute.installation import Installation
from workers.execute.isolation import Isolation
from workers.probes import PROBE_EVERY_SECONDS, defect_of

# No installer rests for so long between two files.
MAX_QUIET_SECONDS = 20
# Far more than the clocks of a host and its file server differ.
SURELY_INSTALLED_SECONDS = 600
# The share of time for listing the files of a toolkit that has a defect. Many workers may share its disk.
BROKEN_TOOLKIT_SHARE = 0.02
STILL_CHANGING = "its files have just changed, and may still be being installed"


def quiet_seconds(settings: Settings) -> float:
    return min(MAX_QUIET_SECONDS, 2 * settings.lease)


class ToolkitSource:
    def __init__(
        self, settings: Settings, isolation: Isolation, script: Script, *, simulate: bool = False
    ) -> None:
        self.script = script
        # At most one of these two is set.
        self.served: Installation | None = None
        self.problem = STILL_CHANGING
        # The last that was probed, with or without a toolkit.
        self.latest: Installation | None = None
        self._settings, self._isolation, self._simulate = settings, isolation, simulate
        self._script_stamp: Stamp = None
        self._needs_version = True
        self._files: dict[str, Stamp] = {}
        self._quiet_since = self._next_look = self._next_probe = 0.0

    @property
    def is_changing(self) -> bool:
        return self.problem == STILL_CHANGING

    def serve_at_once(self) -> None:
        """For a toolkit that a user has just named, and so is installed."""
        self.latest = self._probe()
        self._needs_version = not self.latest.toolkit or self.latest.toolkit.version != UNKNOWN_VERSION
        self._set(self.latest if self.latest.toolkit else None, "")

    def look(self, check_share: float) -> None:
        """`check_share` is the share of one core for checking the toolkit's files."""
        try:
            if self.served:
                self._check(self.served, check_share)
            elif time.monotonic() >= self._next_look:
                self._wait_for_quiet()
        except (FarmError, OSError) as error:
            self._next_look = time.monotonic() + quiet_seconds(self._settings)
            if not self.served:
                self._set(None, " ".join(str(error).split()))

    def _check(self, served: Installation, share: float) -> None:
        toolkit = served.toolkit
        assert toolkit
        is_changed = has_changed(served, share) or self._script_stamp != self._stamp_of_script()
        # A script may source others, whose changes no stamp shows.
        if not is_changed and time.monotonic() < self._next_probe:
            return
        if is_changed:
            self._set(None, STILL_CHANGING)
        probed = self._probe()
        if not (probed.toolkit and probed.toolkit.id == toolkit.id):
            self._set(None, STILL_CHANGING)
        elif is_changed:
            # Its files were only touched.
            self._set(probed, "")

    def _wait_for_quiet(self) -> None:
        began, quiet, files = time.monotonic(), quiet_seconds(self._settings), self._stamps()
        rest = max(quiet, (time.monotonic() - began) / BROKEN_TOOLKIT_SHARE)
        if files != self._files:
            self._files, self._quiet_since, self._next_probe = files, time.monotonic(), 0
            self._set(None, STILL_CHANGING)
        age = time.time() - max((mark.ctime for mark in files.values() if mark), default=0) / 1e9
        is_quiet = age > SURELY_INSTALLED_SECONDS or time.monotonic() - self._quiet_since >= quiet
        self._next_look = time.monotonic() + (rest if is_quiet else quiet / 4)
        if is_quiet and time.monotonic() >= self._next_probe:
            probed = self._probe()
            problem = defect_of(probed, needs_version=self._needs_version)
            if self._stamps() == files:
                self.latest = probed
                self._set(None if problem else probed, problem)

    def _probe(self) -> Installation:
        self._script_stamp, self._next_probe = self._stamp_of_script(), time.monotonic() + PROBE_EVERY_SECONDS
        env, toolkit = toolkit_of(self._settings, self.script, simulate=self._simulate)
        return self._isolation.installation(env, toolkit)

    def _stamp_of_script(self) -> Stamp:
        return stamp(self.script) if self.script else None

    def _stamps(self) -> dict[str, Stamp]:
        """The stamps of all its files, as an installer may be busy with some that no compile reads."""
        return stamps_within(toolkit_homes(compiler_environment(self.script))) | {"": self._stamp_of_script()}

    def _set(self, served: Installation | None, problem: str) -> None:
        if served and served.toolkit:
            log.info("toolkit_served", script=str(self.script or ""), id=served.toolkit.id)
            self.latest, self._files = served, {}
        elif self.served and self.served.toolkit:
            log.warning("toolkit_changed", script=str(self.script or ""), was=self.served.toolkit.id)
        elif problem not in (self.problem, STILL_CHANGING, ""):
            log.warning("toolkit_not_served", script=str(self.script or ""), why=problem)
        self.served, self.problem = served, problem


def has_changed(installation: Installation, share_of_core: float) -> bool:
    toolkit = installation.toolkit
    assert toolkit
    return toolkit.changed(until=0 if toolkit.digests.seconds_until_due(share_of_core) else None)
