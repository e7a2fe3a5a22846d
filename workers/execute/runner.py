"""Turns one ticket into an outcome, from the cache or by running it. It knows nothing of the board."""

import time
from collections.abc import Callable
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

from farm.action import Action, Inputs, Result
from farm.board.messages import POSSIBLE_HOST_FAULTS, Fault, Outcome
from farm.cann.compiler.environment import withheld_variables
from farm.cann.compiler.log import excerpt
from farm.errors import FarmError
from farm.settings import Settings
from farm.store.caches import Caches, Hit
from farm.store.reader import MissingBlob
from farm.system.crashes import as_farm_error
from farm.system.files import as_text
from farm.system.process import Supervisor
from farm.system.text import printable
from workers.capacity import Capacity
from workers.execute.compile import run_compile
from workers.execute.execution import Abandoned, Execution, Workplace
from workers.execute.input_cache import InputCache
from workers.execute.isolation import advice_on_files
from workers.execute.job import JobRun
from workers.execute.open_watcher import OpenWatcher
from workers.execute.output_json import run_output_json
from workers.execute.run_folders import RunFolder, RunFolders
from workers.execute.sandbox import Failed, Sandbox
from workers.execute.scratch_disk import ScratchDisk


class Runner:
    def __init__(
        self,
        settings: Settings,
        name: str,
        caches: Caches,
        scratch: Path,
        supervisor: Supervisor,
        capacity: Capacity,
    ) -> None:
        store = caches.own
        copies = InputCache(store, scratch / "inputs", settings.input_cache_limit)
        inputs = lru_cache(maxsize=512)(partial(store.get_model, Inputs))
        folders = RunFolders(scratch)
        disk = ScratchDisk(scratch, settings.min_free_disk, copies, folders, supervisor)
        self.workplace = Workplace(name, store, caches, scratch, copies, folders, supervisor, inputs, disk)
        self.open_watcher = OpenWatcher(scratch)
        self._settings, self._store, self._capacity = settings, store, capacity
        self._withheld = cache(partial(withheld_variables, settings.toolkit_env, settings.pass_env))

    def run(self, execution: Execution) -> Outcome:
        is_compile, reusable, began = execution.needs.kind == "compile", False, time.monotonic()
        folder = self.workplace.folders.spare() if is_compile else self.workplace.folders.new()
        try:
            outcome = self._try(execution, folder)
            if outcome.fault and self.workplace.disk.was_filled_by_another(folder, began):
                raise Abandoned
            reusable = is_compile and not outcome.fault
            return outcome
        finally:
            self.workplace.folders.release(folder, reusable=reusable)

    def _try(self, execution: Execution, folder: RunFolder) -> Outcome:
        try:
            try:
                return self._run(execution, folder)
            except Failed as failure:
                return self._failure(execution, failure)
        except Abandoned:
            raise
        except Exception as error:
            if isinstance(error, OSError):
                self.workplace.disk.make_room()
            fault, message = fault_of(error, self.workplace.scratch)
            return _outcome(execution, fault=fault, message=message)

    def _run(self, execution: Execution, folder: RunFolder) -> Outcome:
        action = self._store.get_model(Action, execution.ticket.action)
        execution.installation = execution.installation.for_action(action, self._settings.pass_env)
        sandbox = Sandbox(action, folder, execution.installation)
        action, make = self._prepare(execution, sandbox)
        if execution.ticket.cache == "use" and (hit := self._look_up(action)):
            return Outcome(result=hit.result, reused=True, cache_from=hit.source)
        try:
            result = make()
        except Failed as failure:
            # Otherwise the next build would report the old success.
            if execution.ticket.cache == "refresh" and failure.fault in (
                "source",
                "timeout",
                "killed",
                *POSSIBLE_HOST_FAULTS,
            ):
                self._store.delete_results([action])
            raise
        if execution.abort.is_set():
            raise Abandoned
        if execution.ticket.cache == "refresh":
            self._store.delete_results([action])
        # What a killed program was writing may be cut short.
        may_be_cached = execution.ticket.cache != "off" and not (
            execution.leftovers or execution.unhashed_path
        )
        # A run that lost its lease may end after the one that took its place, whose result then stands.
        if may_be_cached and not self._store.look_up([action])[0]:
            self._store.put_results([(action, result)])
        return _outcome(execution, result=result)

    def _look_up(self, action: Action) -> Hit | None:
        """Another build may have finished it meanwhile. And with a fingerprint, only now is its key known."""
        return (self.workplace.caches if action.fingerprint else Caches(self._store)).look_up([action])[0]

    def _prepare(self, execution: Execution, sandbox: Sandbox) -> tuple[Action, Callable[[], Result]]:
        """The action as the cache knows it, and what makes its result."""
        action = sandbox.action
        if action.kind == "compile":
            return action, partial(run_compile, execution, sandbox, self.open_watcher)
        if action.kind == "output_json":
            return action, partial(run_output_json, execution, action)
        job = JobRun(execution, sandbox, self._capacity.devices)
        return job.fingerprinted(), job.execute

    def _failure(self, execution: Execution, failure: Failed) -> Outcome:
        (log,) = self._store.put(execution.log.encode())
        diagnostics, message = excerpt(execution.log), str(failure)
        if execution.needs.kind == "compile" and (namespaces := execution.installation.for_compiles):
            message = ". ".join(filter(None, [message, advice_on_files(namespaces.view, execution.log)]))
        return _outcome(
            execution,
            fault=failure.fault,
            message=message,
            diagnostics=diagnostics,
            log=log,
            withheld_variables=self._withheld() if failure.fault in POSSIBLE_HOST_FAULTS else [],
        )


def _outcome(execution: Execution, **verdict: Any) -> Outcome:
    warnings = []
    if path := execution.unhashed_path:
        warnings.append(
            f"Kernels and tiling keys whose commands name {path} are not cached, since that lies outside the "
            "sandbox and the toolkit. Move it into one of them."
        )
    return Outcome(
        warnings=warnings,
        not_isolated=execution.installation.not_isolated if execution.growing_log else "",
        exit_status=execution.status,
        seconds=execution.seconds,
        memory=execution.memory,
        tiling_keys=execution.tiling_keys,
        slot_uses=execution.slot_uses,
        refused_keys_of=execution.refused_keys_of,
        leftovers=[printable(as_text(name)) for name in execution.leftovers],
        partial_outputs=execution.partial_outputs,
        **verdict,
    )


def fault_of(error: Exception, scratch: Path) -> tuple[Fault, str]:
    match error:
        case Failed():
            return error.fault, str(error)
        case MissingBlob():
            return "missing", str(error)
        case FarmError():
            return "store", str(error)
        case OSError():
            return "host", f"{error.strerror}: {error.filename or scratch}"
    return "crash", str(as_farm_error(error))
