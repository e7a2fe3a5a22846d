"""The parts of a worker that tiling keys need."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from farm.system.process import Watch
from workers.execute.execution import Workplace
from workers.keys.jobserver import Jobserver
from workers.keys.kernel import Kernel
from workers.keys.saver import KeySaver
from workers.slot_loop import SlotLoop


class KeyServices(NamedTuple):
    workplace: Workplace
    loop: SlotLoop
    saver: KeySaver


@contextlib.contextmanager
def lending_slots(services: KeyServices, kernel: Kernel, watch: Watch) -> Iterator[Jobserver]:
    """Lends idle slots to the real make, through a jobserver."""
    loop = services.loop
    with Jobserver.opened(services.workplace.scratch, kernel, watch) as server:
        loop.send(partial(loop.kernels.add, kernel))
        loop.send(partial(loop.jobservers.add, server))
        try:
            yield server
        finally:
            loop.ask(partial(loop.jobservers.remove, server))
