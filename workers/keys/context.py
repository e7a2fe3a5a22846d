"""What the parts of this package hand to each other."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from farm.board.board import Board
from farm.cann.compiler.toolkit import Toolkit
from farm.settings import Settings
from farm.system.process import Watch
from workers.capacity import Capacity, Share
from workers.execute.execution import Execution, Workplace
from workers.execute.sandbox import Sandbox
from workers.keys.saver import KeySaver
from workers.keys.tally import Tally


class KeyServices(NamedTuple):
    """The parts of a worker that tiling keys need."""

    settings: Settings
    board: Board
    workplace: Workplace
    capacity: Capacity
    saver: KeySaver
    # Makes the worker fill its free slots.
    wake: Callable[[], None]


@dataclass(frozen=True)
class TakenKey:
    """A key that has been given a slot on this worker."""

    index: int
    slot: int
    # What is reserved for it.
    memory: int
    watch: Watch
    free_slot: Callable[[], None]


@dataclass
class RunningKernel:
    """One run of asc_opc on this worker."""

    token: str
    execution: Execution
    sandbox: Sandbox
    toolkit: Toolkit
    share: Share
    watch: Watch
    tally: Tally = field(default_factory=Tally)
    has_slot_since: float | None = field(default_factory=time.monotonic)

    def end_slot_use(self) -> None:
        if self.has_slot_since is not None:
            seconds, self.has_slot_since = time.monotonic() - self.has_slot_since, None
            self.tally.add_front_end(self.execution.workplace.worker, self.share.slot, seconds)
