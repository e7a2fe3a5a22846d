"""Turns one ticket into an outcome, from the cache or by running it. It knows nothing of the board."""

from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path

from farm.action import Action, Inputs, Result
from farm.board.messages import Outcome
from farm.cann.compiler.log import excerpt
from farm.errors import FarmError
from farm.settings import Settings
from farm.store.store import MissingBlob, Store
from farm.system.crashes import as_farm_error
from farm.system.process import Supervisor
from workers.capacity import Capacity
from workers.execute.compile import run_compile
from workers.execute.execution import Abandoned, Execution, Workplace
from workers.execute.input_cache import InputCache
from workers.execute.job import JobRun
from workers.execute.open_watcher import OpenWatcher
from workers.execute.output_json import run_output_json
from workers.execute.sandbox import Failed, RunFolder, RunFolders, Sandbox


class Runner:
    def __init__(
        self,
        settings: Settings,
        name: str,
        store: Store,
        scratch: Path,
        supervisor: Supervisor,
        capacity: Capacity,
    ) -> None:
        self._cache = InputCache(store, scratch / "inputs", settings.input_cache_limit)
        self.open_watcher = OpenWatcher(scratch)
        inputs = lru_cache(maxsize=512)(partial(store.get_model, Inputs))
        self.workplace = Workplace(name, store, scratch, self._cache, supervisor, inputs)
        self._settings = settings
        self._store = store
        self._scratch = scratch
        self._capacity = capacity
        self._folders = RunFolders(scratch)

    def run(self, execution: Execution) -> Outcome:
        is_compile, reusable = execution.needs.kind == "compile", False
        folder = self._folders.spare() if is_compile else self._folders.new()
        try:
            try:
                outcome = self._run(execution, folder)
                reusable = is_compile
                return outcome
            except Failed as failure:
                return self._failure(execution, failure)
        except MissingBlob as error:
            return Outcome(fault="missing", message=str(error))
        except FarmError as error:
            return Outcome(fault="store", message=str(error))
        except OSError as error:
            self.make_space()
            return Outcome(fault="host", message=f"{error.strerror}: {error.filename or self._scratch}")
        except Abandoned:
            raise
        except Exception as error:
            return Outcome(fault="crash", message=str(as_farm_error(error)))
        finally:
            self._folders.release(folder, reusable=reusable)

    def make_space(self) -> None:
        self._cache.clear()
        self._folders.remove_spares()

    def _run(self, execution: Execution, folder: RunFolder) -> Outcome:
        sandbox = Sandbox(self._store.get_model(Action, execution.ticket.action), folder)
        action, make = self._prepare(execution, sandbox)
        # Another build may have finished it since this one's coordinator looked.
        if execution.ticket.cache == "use" and (cached := self._store.look_up([action])[0]):
            return Outcome(result=cached, reused=True)
        result = make()
        if execution.abort.is_set():
            raise Abandoned
        if execution.ticket.cache == "refresh":
            self._store.delete_results([action])
        # A run that lost its lease may end after the one that took its place, whose result then stands.
        if execution.ticket.cache != "off" and not self._store.look_up([action])[0]:
            self._store.put_result(action, result)
        return Outcome(result=result)

    def _prepare(self, execution: Execution, sandbox: Sandbox) -> tuple[Action, Callable[[], Result]]:
        """The action as the cache knows it, and what makes its result."""
        action, capacity = sandbox.action, self._capacity
        if action.kind == "compile":
            return action, partial(
                run_compile, execution, sandbox, self.open_watcher, capacity.cores_per_slot
            )
        if action.kind == "output_json":
            return action, partial(run_output_json, execution, action)
        job = JobRun(execution, sandbox)
        return job.fingerprinted(), partial(job.execute, capacity.devices, self._settings.device_variable)

    def _failure(self, execution: Execution, failure: Failed) -> Outcome:
        (log,) = self._store.put(execution.log.encode())
        return Outcome(
            fault=failure.fault,
            message=str(failure),
            diagnostics=excerpt(execution.log),
            log=log,
            seconds=execution.seconds,
            memory=execution.memory,
        )
