"""Queues all of an output root's command list, so that a caller's `make -j` does not cap the farm."""

import threading
from contextlib import suppress
from itertools import groupby
from pathlib import Path

from farm.cann.commands import COMPILE_COMMANDS
from farm.cann.inputs.tiling_library import SearchPaths
from farm.cann.plan.command_lists import read_invocations
from farm.cann.plan.invocation import Invocation
from farm.cann.tree import Tree
from farm.coordinator.build import BuildOver
from farm.errors import FarmError, InputError
from farm.system.files import Stamp, stamp
from farm.wrap.requests import Orders
from farm.wrap.scans import Scans


class Prefetcher:
    def __init__(self, scans: Scans, orders: Orders) -> None:
        self._scans, self._orders = scans, orders
        self._read: dict[Path, Stamp] = {}
        self._reading: set[Path] = set()
        self._lock = threading.Lock()

    def follow(self, call: Invocation, tree: Tree, variables: SearchPaths) -> None:
        """Starts on the list of the call's root, if it is new or was written again."""
        path = call.output.parent.parent / "opc_cmd" / COMPILE_COMMANDS
        current = stamp(str(path))
        with self._lock:
            if current is None or current == self._read.get(path) or path in self._reading:
                return
            self._read[path] = current
            self._reading.add(path)
        arguments = path, tree, call.soc, variables
        threading.Thread(target=self._queue, args=arguments, name="prefetch", daemon=True).start()

    def _queue(self, path: Path, tree: Tree, soc: str, variables: SearchPaths) -> None:
        """Whatever is wrong here is told to the caller that asks for it, if one does."""
        with suppress(FarmError, OSError, BuildOver):
            maker = self._scans.fresh(tree, soc, variables)
            listed = (call for call in read_invocations(path) if call.soc == soc)
            for _, group in groupby(listed, key=lambda call: call.script):
                calls = list(group)
                kernels = [kernel for call in calls for kernel in call.kernels]
                with suppress(InputError):
                    self._orders.place(maker, calls[0], kernels, urgent=False)
        self._reading.remove(path)
