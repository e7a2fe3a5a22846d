"""The devices that a worker may give to jobs, and the variable that tells a job which it has."""

import os
from collections.abc import Iterable

from farm.settings import Settings
from farm.system import host

RUNTIME_VARIABLE = "ASCEND_RT_VISIBLE_DEVICES"


class Devices:
    def __init__(self, settings: Settings) -> None:
        self._variable = settings.device_variable
        given = settings.devices or self._named_by_variable()
        self.ids = list(dict.fromkeys(host.ascend_devices() if given is None else given))
        # For a job that holds none. It must not see the cards that this worker was not given.
        self.variable_for_all = {} if given is None else self.variable_for(self.ids)

    def variable_for(self, held: Iterable[str]) -> dict[str, str]:
        """CANN's runtime counts from 0 over the devices that it can see, and wants their numbers in order."""
        present, ids = host.ascend_devices(), list(held)
        if self._variable == RUNTIME_VARIABLE and set(ids) <= set(present):
            ids = [str(number) for number, device in enumerate(present) if device in ids]
        return {self._variable: ",".join(ids)}

    def _named_by_variable(self) -> list[str] | None:
        """None if the worker's own variable sets no limit."""
        words = [word.strip() for word in os.environ.get(self._variable, "").split(",") if word.strip()]
        if not words:
            return None
        if self._variable != RUNTIME_VARIABLE or not (present := host.ascend_devices()):
            return words
        by_number = {str(number): device for number, device in enumerate(present)}
        return [by_number[word] for word in words if word in by_number]
