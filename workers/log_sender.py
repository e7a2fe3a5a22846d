"""Sends the board what the running steps print, so that users can read it before those end."""

import contextlib
import threading
import time

from farm.board.board import Board
from farm.errors import FarmError
from workers.slots import Slots


def start_sending_logs(board: Board, slots: Slots, tick: float) -> None:
    def forever() -> None:
        while True:
            time.sleep(tick)
            for (ticket, token), execution in slots.executions.items():
                # The whole log comes when the step ends, so a piece may be lost.
                with contextlib.suppress(FarmError, OSError):
                    if execution.growing_log and any(news := execution.growing_log.read_new()):
                        board.add_to_log(ticket, token, *news)

    threading.Thread(target=forever, name="logs", daemon=True).start()
