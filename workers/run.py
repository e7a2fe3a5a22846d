"""One attempt at one ticket, and the two ways in which it can end without a result."""

import threading
from dataclasses import dataclass

from farm.board.messages import Fault, Needs, Ticket
from workers.capabilities import Equipment


@dataclass
class Run:
    ticket: Ticket
    needs: Needs
    equipment: Equipment
    abort: threading.Event
    log: str = ""
    seconds: float = 0
    memory: int = 0


class Abandoned(Exception):
    """The run was aborted, or its toolkit changed, so nothing that it made can be trusted."""


class Failed(Exception):
    def __init__(self, fault: Fault, message: str) -> None:
        super().__init__(message)
        self.fault = fault
