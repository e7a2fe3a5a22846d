"""Compiles keys for a kernel that runs on another worker, in one sandbox for all of this worker's slots."""

import threading
import time

from farm.board.messages import BatchName, KeyReport
from farm.cann.key_actions import KeyBatch
from farm.system.process import Watch
from workers.capabilities import Capabilities
from workers.execute.execution import Abandoned
from workers.execute.runner import fault_of
from workers.keys.context import KeyServices, TakenKey
from workers.keys.key_sandbox import KeySandbox


class RemoteBatch:
    def __init__(self, services: KeyServices, name: BatchName, blob: str, capabilities: Capabilities) -> None:
        self.name = name
        self.running: set[Watch] = set()
        self._services, self._workplace, self._blob = services, services.workplace, blob
        self._capabilities = capabilities
        self._folder = self._workplace.folders.new()
        self._filling = threading.Lock()
        self._sandbox: KeySandbox | None = None

    def run_key(self, key: TakenKey) -> KeyReport:
        report = KeyReport(index=key.index, worker=self._workplace.worker, slot=key.slot)
        started = ended = time.monotonic()
        try:
            sandbox = self._filled_sandbox()
            try:
                compiled = sandbox.compile(key.index, key.watch)
            finally:
                ended = time.monotonic()
            entry, _ = sandbox.key_batch.recipes[key.index]
            self._services.saver.save(entry, compiled, sandbox.toolkit, key.free_slot)
        except Abandoned:
            report.fault, report.message = "host", "the worker has stopped, or its toolkit has changed"
        except Exception as error:
            report.fault, report.message = fault_of(error, self._workplace.scratch)
        report.seconds, report.age = ended - started, time.monotonic() - ended
        return report

    def remove(self) -> None:
        self._workplace.supervisor.kill_leftovers()
        self._workplace.folders.release(self._folder, reusable=False)

    def _filled_sandbox(self) -> KeySandbox:
        with self._filling:
            if self._sandbox is None:
                keys = self._workplace.store.get_model(KeyBatch, self._blob)
                self._sandbox = KeySandbox(self._workplace, self._folder, keys, self._capabilities)
            return self._sandbox
