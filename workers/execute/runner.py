"""Turns one ticket into an outcome, from the cache or by running it. It knows nothing of the board."""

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
from workers.execute.job import JobRun
from workers.execute.open_watcher import OpenWatcher
from workers.execute.output_json import run_output_json
from workers.execute.sandbox import Failed, RunFolder, RunFolders, Sandbox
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
        self.workplace = Workplace(
            name,
            store,
            caches,
            scratch,
            copies,
            RunFolders(scratch),
            supervisor,
            inputs,
            ScratchDisk(scratch),
        )
        self.open_watcher = OpenWatcher(scratch)
        self._settings, self._store, self._capacity = settings, store, capacity
        self._withheld = cache(partial(withheld_variables, settings.toolkit_env, settings.pass_env))

    def run(self, execution: Execution) -> Outcome:
        is_compile, reusable = execution.needs.kind == "compile", False
        folder = self.workplace.folders.spare() if is_compile else self.workplace.folders.new()
        try:
            try:
                outcome = self._run(execution, folder)
                reusable = is_compile
                return outcome
            except Failed as failure:
                return self._failure(execution, failure)
        except Abandoned:
            raise
        except Exception as error:
            if isinstance(error, OSError):
                self.make_space()
            fault, message = fault_of(error, self.workplace.scratch)
            return _outcome(execution, fault=fault, message=message)
        finally:
            self.workplace.folders.release(folder, reusable=reusable)

    def make_space(self) -> None:
        self.workplace.disk.look()
        self.workplace.cache.clear()
        self.workplace.folders.remove_spares()

    def _run(self, execution: Execution, folder: RunFolder) -> Outcome:
        sandbox = Sandbox(
            self._store.get_model(Action, execution.ticket.action), folder, execution.capabilities.toolkit
        )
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
        may_be_cached = execution.ticket.cache != "off" and not execution.leftovers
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
        job = JobRun(execution, sandbox, self._settings.pass_env)
        return job.fingerprinted(), partial(
            job.execute, self._capacity.devices, self._settings.device_variable
        )

    def _failure(self, execution: Execution, failure: Failed) -> Outcome:
        (log,) = self._store.put(execution.log.encode())
        diagnostics = excerpt(execution.log)
        return _outcome(
            execution,
            fault=failure.fault,
            message=str(failure),
            diagnostics=diagnostics,
            log=log,
            withheld_variables=self._withheld() if failure.fault in POSSIBLE_HOST_FAULTS else [],
        )


def _outcome(execution: Execution, **verdict: Any) -> Outcome:
    return Outcome(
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
