"""Compiles keys for a kernel that runs on another worker, in one sandbox for all of this worker's slots."""

import threading
import time
from collections.abc import Callable
from functools import partial

from farm.board.messages import Fault, OthersBatch
from farm.cann.key_actions import KeyBatch
from farm.store.tiling_keys import CompiledKey
from farm.system.process import Watch
from farm.system.threads import in_background
from workers.capabilities import Capabilities
from workers.execute.compile import NewLog
from workers.execute.execution import Abandoned
from workers.execute.runner import fault_of
from workers.keys.attempt import KeyEnd
from workers.keys.context import KeyServices
from workers.keys.key_sandbox import KeySandbox
from workers.keys.running_key import RunningKey


class OthersBatchRunner:
    def __init__(
        self, services: KeyServices, batch: OthersBatch, capabilities: Capabilities, abort: threading.Event
    ) -> None:
        self._services, self._workplace, self._batch = services, services.workplace, batch
        self._capabilities, self._abort = capabilities, abort
        self._folder = self._workplace.folders.new()
        self._filling = threading.Lock()
        self._sandbox: KeySandbox | None = None

    def start(
        self, index: int, ended: Callable[[KeyEnd], None], saved: Callable[[Exception | None], None]
    ) -> RunningKey:
        def save(key: CompiledKey) -> None:
            assert self._sandbox
            entry, _ = self._sandbox.key_batch.recipes[index]
            key.facts.key_pack = self._sandbox.key_batch.key_pack
            services.saver.add(
                self._workplace.store,
                entry,
                key,
                self._sandbox.toolkit,
                lambda error: services.loop.send(partial(saved, error)),
            )

        services = self._services
        key = RunningKey(services, self._batch.ticket, self._abort)
        return key.start(partial(self._compile, index), save, ended)

    def hurry(self) -> None:
        self._services.saver.hurry(time.monotonic())

    def fault_of(self, error: Exception) -> tuple[Fault, str]:
        if isinstance(error, Abandoned):
            return "host", "the worker has stopped, or its toolkit has changed"
        return fault_of(error, self._workplace.scratch)

    def remove(self) -> None:
        in_background(self._remove)

    def _remove(self) -> None:
        if self._sandbox:
            self._sandbox.close()
        self._workplace.supervisor.kill_leftovers()
        self._workplace.folders.release(self._folder, reusable=False)

    def _compile(self, index: int, watch: Watch, new_log: NewLog) -> CompiledKey:
        with self._filling:
            if self._sandbox is None:
                keys = self._workplace.store.get_model(KeyBatch, self._batch.blob)
                installation = self._capabilities.installation(keys.shared.toolkit)
                self._sandbox = KeySandbox(self._workplace, self._folder, keys, installation)
        return self._sandbox.compile(index, watch, new_log)
