"""Runs asc_opc in the way that the setting `tiling_keys` asks for, and answers its calls of make."""

import contextlib
import os
import secrets
import threading
from typing import get_args

from farm.board.messages import BatchName
from farm.cann.actions import compiler_of
from farm.cann.compiler.environment import JOBSERVER_ENV, SERIAL_KEYS_ENV
from farm.cann.compiler.makefile import OtherShape, makefile_named, read_recipes, without_jobs
from farm.cann.key_actions import HostPaths, changed_variables, key_batch
from farm.settings import KeyMode
from farm.system.files import read_file
from farm.system.logging import log
from farm.system.process import Ended, Launch
from farm.system.text import counted
from workers.capacity import Share
from workers.execute.compile import KeyFailed
from workers.execute.execution import KILLED_STATUS, Abandoned, Execution
from workers.execute.sandbox import Failed, Sandbox
from workers.keys.context import KeyServices, RunningKernel
from workers.keys.jobserver import MAKE_FLAGS, Jobserver, Jobservers
from workers.keys.key_runner import KeyRunner
from workers.keys.local_batch import LocalBatch
from workers.keys.make_calls import MakeCall, MakeCalls

NUMBERS_SHOWN = 5


class TilingKeys:
    """All that a worker has for tiling keys."""

    def __init__(self, services: KeyServices) -> None:
        scratch = services.workplace.scratch
        self.services = services
        self.runner = KeyRunner(services)
        self.jobservers = Jobservers(services.workplace.worker, scratch / "jobservers", services.capacity)
        self._make_calls = MakeCalls(scratch / "bin")

    def run_kernel(
        self, token: str, share: Share, execution: Execution, sandbox: Sandbox, command: Launch
    ) -> Ended:
        # Dumps are files beside the objects, which only the real make leaves there.
        limit: KeyMode = "host" if sandbox.action.outputs else "farm"
        modes = self.services.settings.tiling_keys, execution.ticket.tiling_keys, limit
        mode, toolkit = min(modes, key=get_args(KeyMode).index), execution.capabilities.toolkit
        if mode == "serial" or not toolkit:
            return execution.run(sandbox, command)
        env = {name: value for name, value in command.env.items() if name not in SERIAL_KEYS_ENV}
        command = command._replace(env=env | JOBSERVER_ENV)
        kernel = RunningKernel(token, execution, sandbox, toolkit, share, execution.new_watch())
        ended = (
            self._run_with_jobserver(kernel, command) if mode == "host" else self._intercept(kernel, command)
        )
        _add_up(kernel)
        return ended

    def _run_with_jobserver(self, kernel: RunningKernel, command: Launch) -> Ended:
        with (
            self.jobservers.serving(kernel.share, kernel.watch, kernel.tally) as server,
            server.make_ends() as ends,
        ):
            self.services.wake()
            env = command.env | {"MAKEFLAGS": MAKE_FLAGS.format(*ends)}
            return kernel.execution.run(
                kernel.sandbox, command._replace(env=env, inherited_fds=ends), kernel.watch
            )

    def _intercept(self, kernel: RunningKernel, command: Launch) -> Ended:
        calls = _KernelCalls(self, kernel, command)
        try:
            with self._make_calls.intercepted(command, calls.answer) as intercepted:
                ended = kernel.execution.run(kernel.sandbox, intercepted, kernel.watch)
        finally:
            calls.close()
        kernel.execution.key_failure = calls.failure(ended)
        if 0 < ended.status != KILLED_STATUS and not kernel.execution.key_failure:
            # The linker may have refused an object, which would otherwise fail every later attempt too.
            calls.remove_from_cache()
        return ended


class _KernelCalls:
    """The calls of make by one kernel."""

    def __init__(self, keys: TilingKeys, kernel: RunningKernel, command: Launch) -> None:
        self._keys, self._services, self._kernel, self._command = keys, keys.services, kernel, command
        self._batches: list[LocalBatch] = []
        # The board has one batch of a kernel at a time.
        self._answering = threading.Lock()
        self._resources = contextlib.ExitStack()
        self._jobserver: Jobserver | None = None
        self._error: Exception | None = None

    def answer(self, call: MakeCall) -> None:
        with self._answering:
            try:
                if not self._kernel.watch.has_ended:
                    self._answer(call)
            except Exception as error:
                # asc_opc ignores make's status, and would link whatever is there.
                self._error, self._kernel.watch.stopped = self._error or error, True
                self._services.workplace.supervisor.enforce()

    def close(self) -> None:
        for batch in self._batches[-1:]:
            batch.notify()
        with self._answering:
            self._resources.close()
        for batch in self._batches:
            batch.wait_until_saved()

    def remove_from_cache(self) -> None:
        for batch in self._batches:
            batch.remove_from_cache()

    def failure(self, ended: Ended) -> Failed | None:
        error, running = self._error, [number for batch in self._batches for number in batch.interrupted]
        if ended.timed_out and error:
            numbers = ", ".join(running[:NUMBERS_SHOWN]) + (", ..." if running[NUMBERS_SHOWN:] else "")
            which = f" ({counted(len(running), 'tiling key')} still ran: {numbers})" if running else ""
            return Failed("timeout", ended.describe() + which)
        if error is None or isinstance(error, Failed):
            return error
        if isinstance(error, Abandoned | BrokenPipeError):
            compiler = compiler_of(self._kernel.sandbox.action)
            return Failed("killed", f"{compiler} {ended.describe()} before its tiling keys were done")
        raise error

    def _answer(self, call: MakeCall) -> None:
        kernel = self._kernel
        try:
            batch = self._batch_of(call.launch)
        except OtherShape as reason:
            log.info("keys_left_to_make", name=kernel.sandbox.action.name, why=str(reason))
            kernel.tally.add_log(
                kernel.sandbox.anonymise(f"farm: make compiled these tiling keys: {reason}.\n")
            )
            call.run_real_make(without_jobs(call.launch.args), self._lend_slots().pipes)
            return
        self._batches.append(batch)
        with self._keys.runner.offering(batch):
            batch.compile()
        call.succeed()

    def _batch_of(self, make: Launch) -> LocalBatch:
        kernel, action, ticket = self._kernel, self._kernel.sandbox.action, self._kernel.execution.ticket
        if make.cwd != os.path.realpath(self._command.cwd):
            raise OtherShape("make runs in another folder than the compiler")
        try:
            text = read_file(os.path.join(make.cwd, makefile_named(make.args))).decode()
        except (OSError, UnicodeDecodeError):
            raise OtherShape("its makefile cannot be read as UTF-8 text") from None
        recipes = read_recipes(text)
        keys = key_batch(
            action,
            self._services.workplace.inputs(action.inputs),
            recipes,
            changed_variables(self._command.env, make.env),
            HostPaths(kernel.sandbox.root, kernel.toolkit),
            salt=secrets.token_hex(8) if ticket.cache == "off" else "",
        )
        if path := keys.outside_path:
            kernel.tally.outside_path = path
            kernel.tally.add_log(f"farm: these tiling keys stayed on one worker, since they name {path}.\n")
        name = BatchName(ticket=ticket.id, id=secrets.token_hex(8))
        return LocalBatch(self._services, kernel, name, keys, recipes, make)

    def _lend_slots(self) -> Jobserver:
        if self._jobserver is None:
            kernel = self._kernel
            serving = self._keys.jobservers.serving(kernel.share, kernel.watch, kernel.tally)
            self._jobserver = self._resources.enter_context(serving)
            self._services.wake()
        return self._jobserver


def _add_up(kernel: RunningKernel) -> None:
    """Makes the execution's figures and log those of asc_opc and its keys together."""
    execution, tally = kernel.execution, kernel.tally
    execution.log += tally.log
    if isinstance(execution.key_failure, KeyFailed):
        execution.log += execution.key_failure.log
    if not (tally.total or tally.uses):
        return
    kernel.end_slot_use()
    counts, execution.slot_uses = tally.counts, tally.uses
    execution.tiling_keys = counts if counts.total else None
    execution.seconds = round(sum(use.end - use.start for use in tally.uses), 3)
    execution.memory += tally.key_memory
