"""Decides whether this worker is quarantined, by repeating a compile that failed here and not elsewhere."""

import threading
import time
from collections.abc import Callable

from farm.board.board import Board
from farm.board.messages import POSSIBLE_HOST_FAULTS, Suspicion, Ticket
from farm.errors import FarmError
from farm.settings import Settings
from farm.system.logging import log
from workers.slots import Slots

# With the first failure, that makes three in a row, which a flaky compiler seldom gives.
FAILED_RERUNS_TO_QUARANTINE = 2


class Probation:
    def __init__(self, settings: Settings, board: Board, slots: Slots, name: str) -> None:
        self._settings, self._board, self._slots, self._name = settings, board, slots, name
        self._proved: Suspicion | None = None

    def is_proved(self, suspicion: Suspicion) -> bool:
        return suspicion == self._proved

    def start(self, suspicion: Callable[[], Suspicion | None]) -> None:
        def forever() -> None:
            while True:
                time.sleep(self._settings.tick)
                try:
                    self._follow(suspicion)
                except FarmError as error:
                    log.warning("upkeep_failed", cause=str(error))

        threading.Thread(target=forever, name="probation", daemon=True).start()

    def _follow(self, current: Callable[[], Suspicion | None]) -> None:
        """Returns when a rerun has not failed, or `farm resume` has ended the suspicion."""
        suspicion, failures, due, self._proved = current(), 0, 0.0, None
        while suspicion and suspicion == current():
            if time.monotonic() < due:
                time.sleep(self._settings.tick)
            elif not self._fails_again(suspicion.ticket):
                self._board.end_suspicion(self._name)
                # Until a heartbeat has told the daemon.
                time.sleep(self._settings.tick)
                return
            elif (failures := failures + 1) >= FAILED_RERUNS_TO_QUARANTINE:
                self._proved, due = suspicion, time.monotonic() + self._settings.probation

    def _fails_again(self, ticket: Ticket) -> bool:
        """One that cannot be made, as when its inputs or its toolkit have gone, is no evidence."""
        outcome = self._slots.rerun(ticket)
        if outcome:
            log.info("probation", name=ticket.name, passed=not outcome.fault, cause=outcome.message)
        return bool(outcome and outcome.fault in ("source", *POSSIBLE_HOST_FAULTS))
