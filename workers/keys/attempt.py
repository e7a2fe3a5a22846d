"""One attempt at a tiling key on this worker, as the slot loop sees it."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from farm.journal import KeyOutcome
from farm.store.tiling_keys import KeyFacts
from workers.capacity import Capacity
from workers.execute.execution import Abandoned
from workers.execute.sandbox import Failed


class Host(NamedTuple):
    """The worker, for the parts that its slot loop owns."""

    name: str
    capacity: Capacity
    now: Callable[[], float]
    tick: float
    lease: float


class KeyProcess(Protocol):
    @property
    def peak(self) -> int:
        """The most memory that it has used so far."""

    def output(self) -> str:
        """What it has printed so far."""

    def stop(self) -> None:
        """Its end is still reported."""


class KeyEnd(NamedTuple):
    facts: KeyFacts = KeyFacts(log="", seconds=0, memory=0)
    # Without one, it has written its object.
    error: Exception | None = None
    # The loop may hear of it much later, if Redis does not answer.
    at: float = 0

    @property
    def outcome(self) -> KeyOutcome:
        match self.error:
            case None:
                return "built"
            case Abandoned():
                return "stopped"
            case Failed(fault="killed"):
                return "killed"
            case Failed(fault="timeout"):
                return "timed_out"
        return "failed"
