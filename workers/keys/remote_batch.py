"""Compiles keys for a kernel that runs on another worker, in one sandbox for all of this worker's slots."""

import threading
import time
from typing import NamedTuple

from farm.board.messages import BatchName, KeyReport
from farm.cann.compiler.environment import CALL_ENV
from farm.cann.compiler.makefile import KeyRecipe
from farm.cann.compiler.toolkit import Toolkit
from farm.cann.key_actions import HostPaths, KeyBatch
from farm.system.process import Launch, Watch
from workers.capabilities import Capabilities
from workers.execute.compile import compile_key
from workers.execute.execution import Abandoned, temporary_folder
from workers.execute.runner import fault_of
from workers.execute.sandbox import Sandbox
from workers.keys.context import TakenKey, Worker


class _Filled(NamedTuple):
    recipes: list[tuple[str, KeyRecipe]]
    toolkit: Toolkit
    paths: HostPaths
    sandbox: Sandbox
    launch: Launch


class RemoteBatch:
    def __init__(self, worker: Worker, name: BatchName, blob: str, capabilities: Capabilities) -> None:
        self.name = name
        self.running: set[Watch] = set()
        self._worker, self._workplace, self._blob = worker, worker.workplace, blob
        self._capabilities = capabilities
        self._folder = self._workplace.folders.new()
        self._filling = threading.Lock()
        self._filled: _Filled | None = None

    def run_key(self, key: TakenKey) -> KeyReport:
        report = KeyReport(index=key.index, worker=self._workplace.worker, slot=key.slot)
        started = ended = time.monotonic()
        try:
            filled = self._fill()
            entry, recipe = filled.recipes[key.index]
            try:
                compiled = compile_key(
                    filled.paths.restore_recipe(recipe),
                    filled.launch,
                    filled.sandbox,
                    key.watch,
                    self._workplace,
                )
            finally:
                ended = time.monotonic()
            self._worker.saver.save(entry, compiled, filled.toolkit, key.free_slot)
        except Abandoned:
            report.fault, report.message = "host", "the worker has stopped, or its toolkit has changed"
        except Exception as error:
            report.fault, report.message = fault_of(error, self._workplace.scratch)
        report.seconds, report.age = ended - started, time.monotonic() - ended
        return report

    def remove(self) -> None:
        self._workplace.folders.release(self._folder, reusable=False)

    def _fill(self) -> _Filled:
        with self._filling:
            if self._filled is None:
                keys = self._workplace.store.get_model(KeyBatch, self._blob)
                toolkit = self._capabilities.toolkit
                if not (toolkit and self._capabilities.has(keys.shared.toolkit, until=0)):
                    raise Abandoned
                paths = HostPaths(self._folder.sandbox, toolkit)
                sandbox = Sandbox(paths.restore_action(keys.shared), self._folder)
                sandbox.fill(keys.sources, self._workplace.cache, writable=False)
                temporary_folder(sandbox).mkdir(exist_ok=True)
                launch = self._workplace.command(sandbox, self._capabilities)
                launch.env.update(CALL_ENV | launch.env)
                self._filled = _Filled(keys.recipes, toolkit, paths, sandbox, launch)
            return self._filled
