"""The devices that a worker may give to jobs, and the variable that tells a job which it has."""

import os
from collections.abc import Iterable

from farm.settings import Settings
from farm.system import host

RUNTIME_VARIABLE = "ASCEND_RT_VISIBLE_DEVICES"


class Devices:
    def __init__(self, settings: Settings) -> None:
        self._variable, present = settings.device_variable, host.ascend_devices()
        given = [word.strip() for word in os.environ.get(self._variable, "").split(",") if word.strip()]
        limit = settings.devices or given
        if not settings.devices and self._variable == RUNTIME_VARIABLE and present:
            by_number = {str(number): device for number, device in enumerate(present)}
            given = [by_number[number] for number in given if number in by_number]
        self.ids = list(dict.fromkeys((settings.devices or given) if limit else present))
        # For a job that holds none. It must not see the cards that this worker was not given.
        self.variable_for_all = self.variable_for(self.ids) if limit else {}

    def variable_for(self, held: Iterable[str]) -> dict[str, str]:
        """CANN's runtime counts from 0 over the devices that it can see, and wants their numbers in order."""
        present, ids = host.ascend_devices(), list(held)
        if self._variable == RUNTIME_VARIABLE and set(ids) <= set(present):
            ids = [str(number) for number, device in enumerate(present) if device in ids]
        return {self._variable: ",".join(ids)}
