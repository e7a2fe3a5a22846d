"""Adds a build's work, hits and waits to the sums of its farm, which `/metrics` shows as counters."""

import contextlib
import threading
from collections import defaultdict

from farm.board.totals import add_totals
from farm.coordinator.recorder import Observer
from farm.errors import FarmError
from farm.journal import UNFINISHED, StepRecord
from farm.services import Services


class Totals(Observer):
    def __init__(self, services: Services) -> None:
        self._services = services
        self._unsent: dict[str, float] = defaultdict(float)
        self._lock = threading.Lock()

    def step_changed(self, step: StepRecord) -> None:
        if step.state in UNFINISHED or step.is_auxiliary or step.is_preparation:
            return
        self._add(f"{step.noun}s:{step.state}", 1)
        self._add("slot_seconds", step.slot_seconds)
        if keys := step.tiling_keys:
            self._add("keys:built", keys.done - keys.cached)
            self._add("keys:cached", keys.cached)

    def note_wait(self, seconds: float) -> None:
        self._add("waits", 1)
        self._add("wait_seconds", max(0, seconds))

    def send(self) -> None:
        """For any thread. While Redis is away, the sums miss what a build does."""
        with self._lock:
            amounts, self._unsent = self._unsent, defaultdict(float)
        if amounts and (url := self._services.settings.board_url):
            with contextlib.suppress(FarmError):
                add_totals(self._services.client(url), amounts)

    def _add(self, name: str, amount: float) -> None:
        with self._lock:
            self._unsent[name] += amount
