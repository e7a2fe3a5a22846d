"""Answers the calls by which one run of asc_opc would compile tiling keys: of make, and of bisheng itself."""

import contextlib
import os
import secrets
import threading
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from farm.cann.actions import compiler_of
from farm.cann.compiler.makefile import (
    KeyRecipe,
    OtherShape,
    direct_recipe,
    makefile_named,
    read_recipes,
    without_jobs,
)
from farm.cann.key_actions import HostPaths, changed_variables, key_batch
from farm.system.files import read_file
from farm.system.logging import log
from farm.system.process import Ended, Launch, Watch
from workers.execute.compile import REFUSALS, KeyFailed, KeyLauncher
from workers.execute.execution import Abandoned, Execution
from workers.execute.sandbox import Failed, Sandbox
from workers.keys.context import KeyServices, lending_slots
from workers.keys.jobserver import Jobserver
from workers.keys.kernel import Kernel
from workers.keys.key_pack import KeyPack
from workers.keys.own_batch_runner import OwnBatchRunner
from workers.keys.shim_calls import MAKE, ShimCall


class AscOpc(NamedTuple):
    """One run of asc_opc."""

    execution: Execution
    kernel: Kernel
    sandbox: Sandbox
    command: Launch
    watch: Watch
    pack: KeyPack


class KeyCalls:
    def __init__(self, services: KeyServices, program: AscOpc, shims: Path, *, only_own_keys: bool) -> None:
        self.batches: list[OwnBatchRunner] = []
        self.direct_calls: list[OwnBatchRunner] = []
        self._services, self._shims, self._only_own_keys = services, shims, only_own_keys
        self._execution, self._kernel, self._sandbox, self._command, self._watch, self._pack = program
        assert self._execution.installation.toolkit
        self._toolkit = self._execution.installation.toolkit
        self._paths = HostPaths(self._sandbox.inside, self._toolkit)
        # A kernel has one batch at a time.
        self._answering = threading.Lock()
        self._resources = contextlib.ExitStack()
        self._launcher = KeyLauncher(self._sandbox, services.workplace)
        self._resources.callback(self._launcher.close)
        self._jobserver: Jobserver | None = None
        self._error: Exception | None = None

    def answer(self, call: ShimCall) -> None:
        with self._answering:
            try:
                if not (self._watch.has_ended or self._error):
                    (self._answer_make if call.program == MAKE else self._answer_bisheng)(call)
            except Exception as error:
                # asc_opc ignores make's status, and would link whatever is there.
                self._error, self._watch.stopped = error, True
                self._services.workplace.supervisor.enforce()

    def close(self) -> None:
        """For when asc_opc has ended."""
        loop = self._services.loop
        loop.send(partial(loop.kernels.give_up, self._kernel), wake=False)
        with self._answering:
            self._resources.close()
        for batch in self.batches:
            batch.wait_until_saved()

    def failure(self, ended: Ended) -> Failed | None:
        error = self._error
        if error is None or isinstance(error, Failed):
            return error
        if not isinstance(error, Abandoned | ConnectionError):
            raise error
        if ended.timed_out:
            return Failed("timeout", ended.describe())
        compiler = compiler_of(self._sandbox.action)
        return Failed("killed", f"{compiler} {ended.describe()} before its tiling keys were done")

    def _answer_make(self, call: ShimCall) -> None:
        text = ""
        try:
            text = self._makefile_of(call.launch)
            batch = self._batch_of(read_recipes(text), call.launch)
        except OtherShape as reason:
            self._note_unhashed(self._paths.unhashed_path(word.strip("'\"") for word in set(text.split())))
            log.info("keys_left_to_make", name=self._sandbox.action.name, why=str(reason))
            self._execution.add_to_log(f"farm: make compiled these tiling keys: {reason}.\n")
            if self._jobserver is None:
                lending = lending_slots(self._services, self._kernel, self._watch)
                self._jobserver = self._resources.enter_context(lending)
            with self._jobserver.make_ends() as ends:
                call.run_real(without_jobs(call.launch.args), ends)
            return
        self._compile(batch)
        call.exit()

    def _answer_bisheng(self, call: ShimCall) -> None:
        try:
            batch = self._batch_of([direct_recipe([call.program, *call.launch.args])], call.launch)
        except OtherShape:
            self._note_unhashed(self._paths.unhashed_path(call.launch.args))
            call.run_real(call.launch.args)
            return
        # Its own worker is as quick with one key, and needs no files.
        batch.can_move = False
        self.direct_calls.append(batch)
        try:
            self._compile(batch)
        except KeyFailed as failure:
            if failure.fault not in REFUSALS:
                raise
            # asc_opc reads the output, and may try again with other options.
            self._services.loop.ask(self._kernel.record.forget_failed_key)
            call.exit(failure.status, self._sandbox.expand(failure.log))
        else:
            call.exit(0, self._sandbox.expand(batch.last_log))

    def _note_unhashed(self, path: str) -> None:
        self._execution.unhashed_path = self._execution.unhashed_path or path

    def _makefile_of(self, make: Launch) -> str:
        try:
            text = read_file(
                self._sandbox.on_host(os.path.join(make.cwd, makefile_named(make.args)))
            ).decode()
        except (OSError, UnicodeDecodeError, Failed):
            raise OtherShape("its makefile cannot be read as UTF-8 text") from None
        # asc_opc has found the stand-in on PATH.
        shim = str(self._shims / "bisheng")
        return text.replace(shim, self._toolkit.programs.get("bisheng", shim))

    def _batch_of(self, recipes: Sequence[KeyRecipe], launch: Launch) -> OwnBatchRunner:
        action, execution = self._sandbox.action, self._execution
        if launch.cwd != self._command.cwd:
            raise OtherShape("make runs in another folder than the compiler")
        keys = key_batch(
            action,
            self._services.workplace.inputs(action.inputs),
            recipes,
            changed_variables(self._command.env, launch.env),
            self._paths,
            self._sandbox.root,
            salt=secrets.token_hex(8) if execution.ticket.cache == "off" else "",
            key_pack=self._pack.name,
        )
        if path := keys.outside_path:
            execution.add_to_log(f"farm: these tiling keys stayed on one worker, since they name {path}.\n")
            self._note_unhashed(path if self._paths.is_unhashed(path) else "")
        return OwnBatchRunner(self._services, execution, self._launcher, self._pack, keys, recipes, launch)

    def _compile(self, batch: OwnBatchRunner) -> None:
        self.batches.append(batch)
        batch.can_move &= not self._only_own_keys
        use_cache = self._execution.ticket.cache == "use" and batch.is_cached and not self._only_own_keys
        batch.compile(self._kernel, self._watch, use_cache=use_cache)
