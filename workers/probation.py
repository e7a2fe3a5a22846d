"""Decides for which toolkits this worker is quarantined, by repeating compiles that failed only here."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from farm.board.board import Board
from farm.board.messages import POSSIBLE_HOST_FAULTS, Suspicion
from farm.errors import FarmError
from farm.settings import Settings
from farm.system.logging import log
from workers.slots import Slots

# With the first failure, that makes three in a row, which a flaky compiler seldom gives.
FAILED_RERUNS_TO_QUARANTINE = 2


@dataclass
class _Reruns:
    suspicion: Suspicion
    failures: int = 0
    next_at: float = 0


class Probation:
    def __init__(self, settings: Settings, board: Board, slots: Slots, name: str) -> None:
        self._settings, self._board, self._slots, self._name = settings, board, slots, name
        self._reruns: list[_Reruns] = []

    def quarantines(self, suspicions: Sequence[Suspicion]) -> dict[str, str]:
        """The reason for each toolkit whose suspicion is proved."""
        proved = [one.suspicion for one in self._reruns if one.failures >= FAILED_RERUNS_TO_QUARANTINE]
        return {one.toolkit: one.message for one in suspicions if one in proved}

    def start(self, suspicions: Callable[[], Sequence[Suspicion]]) -> None:
        def forever() -> None:
            while True:
                time.sleep(self._settings.tick)
                try:
                    self._follow(suspicions())
                except FarmError as error:
                    log.warning("upkeep_failed", cause=str(error))

        threading.Thread(target=forever, name="probation", daemon=True).start()

    def _follow(self, suspicions: Sequence[Suspicion]) -> None:
        """A suspicion ends when a rerun has not failed, or by `farm resume`."""
        known = [one for one in self._reruns if one.suspicion in suspicions]
        new = [_Reruns(one) for one in suspicions if all(one != old.suspicion for old in known)]
        self._reruns = known + new
        for reruns in self._reruns:
            while time.monotonic() >= reruns.next_at:
                if not self._fails_again(reruns.suspicion):
                    self._board.end_suspicion(self._name, reruns.suspicion.toolkit)
                    # Until a heartbeat has told the daemon.
                    reruns.failures, reruns.next_at = 0, time.monotonic() + 2 * self._settings.tick
                    break
                reruns.failures += 1
                if reruns.failures >= FAILED_RERUNS_TO_QUARANTINE:
                    reruns.next_at = time.monotonic() + self._settings.probation

    def _fails_again(self, suspicion: Suspicion) -> bool:
        """One that cannot be made, as when its inputs or its toolkit have gone, is no evidence."""
        outcome = self._slots.rerun(suspicion)
        if outcome:
            log.info("probation", name=suspicion.ticket.name, passed=not outcome.fault, cause=outcome.message)
        return bool(outcome and outcome.fault in ("source", *POSSIBLE_HOST_FAULTS))
