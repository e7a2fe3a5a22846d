"""Runs asc_opc in the way that the setting `tiling_keys` asks for, and adds up what it and its keys took."""

import contextlib
import time
from functools import partial
from typing import get_args

from farm.cann.actions import compiler_of
from farm.cann.compiler.environment import (
    CCACHE_VARIABLE,
    JOBSERVER_ENV,
    REAL_BISHENG_VARIABLE,
    SERIAL_KEYS_ENV,
)
from farm.settings import KeyMode
from farm.system.files import read_file
from farm.system.process import Ended, Launch, Watch
from workers.capacity import Share
from workers.execute.compile import REFUSALS
from workers.execute.execution import Execution
from workers.execute.sandbox import Sandbox
from workers.keys.context import KeyServices, lending_slots
from workers.keys.jobserver import MAKE_FLAGS
from workers.keys.kernel import Kernel
from workers.keys.key_calls import AscOpc, KeyCalls
from workers.keys.key_pack import KeyPack
from workers.keys.own_batch_runner import OwnBatchRunner
from workers.keys.shim_calls import ShimCalls


class KernelRun:
    """One execution's runs of asc_opc. There is a second if the first could not use its keys."""

    def __init__(
        self,
        services: KeyServices,
        shims: ShimCalls,
        mode: KeyMode,
        execution: Execution,
        token: str,
        share: Share,
    ) -> None:
        """`mode` is the worker's own setting."""
        self._services, self._loop, self._shims = services, services.loop, shims
        self._mode, self._execution = mode, execution
        # The slot loop owns it from a run's first batch until that run ends. At other times this thread does.
        self._kernel = Kernel(self._loop.host, execution.ticket, token, share, execution.add_to_log)
        self._batches: list[OwnBatchRunner] = []
        # Those of the first run, if there is a second.
        self._discarded: list[OwnBatchRunner] = []
        self._pack: KeyPack | None = None

    def run(self, sandbox: Sandbox, command: Launch) -> Ended:
        execution = self._execution
        # Dumps are files beside the objects, which only the real make leaves there.
        limit: KeyMode = "host" if sandbox.action.outputs else "farm"
        mode = min(self._mode, execution.ticket.tiling_keys, limit, key=get_args(KeyMode).index)
        if mode == "serial" or not execution.installation.toolkit:
            return execution.run(sandbox, command)
        env = {name: value for name, value in command.env.items() if name not in SERIAL_KEYS_ENV}
        command = command._replace(env=env | JOBSERVER_ENV)
        self._kernel.begin(time.monotonic() if self._discarded else execution.began)
        run = self._run_with_jobserver if mode == "host" else self._intercept
        try:
            return run(sandbox, command, execution.new_watch())
        finally:
            self._loop.ask(partial(self._loop.kernels.remove, self._kernel))
            self._add_up()

    def discard_keys(self) -> bool:
        for batch in self._batches:
            batch.remove_from_cache()
        if has_foreign_objects := any(batch.has_foreign_objects for batch in self._batches):
            self._discarded = self._batches
            self._kernel.start_over()
        return has_foreign_objects

    def save_pack(self) -> None:
        if self._pack:
            self._pack.save()

    def workers_whose_keys_differed(self) -> list[str]:
        workers = {
            worker
            for old, new in zip(self._discarded, self._batches, strict=False)
            for index, (worker, digest) in old.origins.items()
            if index in new.origins and digest != new.origins[index][1]
        }
        return sorted(workers - {"", self._loop.host.name})

    def _add_up(self) -> None:
        """Makes the execution's figures those of asc_opc and its keys together."""
        execution, record = self._execution, self._kernel.record
        if (counts := record.counts) or any(use.keys for use in record.ended):
            execution.tiling_keys, execution.slot_uses = counts, record.ended[:]
            execution.seconds = round(sum(use.end - use.start for use in record.ended), 3)
            execution.seconds_from_scratch = record.seconds_from_scratch
            execution.memory += record.key_memory

    def _run_with_jobserver(self, sandbox: Sandbox, command: Launch, watch: Watch) -> Ended:
        with lending_slots(self._services, self._kernel, watch) as server, server.make_ends() as ends:
            env = command.env | {"MAKEFLAGS": MAKE_FLAGS.format(*ends)}
            return self._execution.run(sandbox, command._replace(env=env, inherited_fds=ends), watch)

    def _intercept(self, sandbox: Sandbox, command: Launch, watch: Watch) -> Ended:
        execution = self._execution
        if bisheng := self._bisheng_to_stand_in_for(sandbox, command):
            command = command._replace(env={REAL_BISHENG_VARIABLE: bisheng} | command.env)
        folder = self._shims.folder_for(bisheng)
        self._pack = self._pack or KeyPack(execution, sandbox.action)
        program = AscOpc(execution, self._kernel, sandbox, command, watch, self._pack)
        calls = KeyCalls(self._services, program, folder, only_own_keys=bool(self._discarded))
        self._batches = calls.batches
        with contextlib.closing(calls), self._shims.intercepted(command, folder, calls.answer) as intercepted:
            try:
                ended = execution.run(sandbox, intercepted, watch)
            finally:
                if any(batch.is_cached for batch in calls.batches):
                    execution.key_pack = self._pack.name
        execution.key_failure = calls.failure(ended)
        if execution.key_failure and execution.key_failure.fault in REFUSALS:
            # These have decided how the keys are compiled, so a bad one may be the cause.
            for batch in calls.direct_calls:
                batch.remove_from_cache()
        return ended

    def _bisheng_to_stand_in_for(self, sandbox: Sandbox, command: Launch) -> str | None:
        """None if another place of bisheng on PATH could change the kernel."""
        action, toolkit = sandbox.action, self._execution.installation.toolkit
        if not toolkit or compiler_of(action) != "asc_opc" or CCACHE_VARIABLE in command.env:
            return None
        paths = (*self._services.workplace.inputs(action.inputs).files, *action.texts)
        scripts = (read_file(sandbox.root / path) for path in paths if path.endswith(".py"))
        if any(b"bisheng" in text and REAL_BISHENG_VARIABLE.encode() not in text for text in scripts):
            return None
        return toolkit.programs.get("bisheng")
