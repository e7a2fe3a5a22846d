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
from farm.services import Services
from farm.store.caches import Caches, Hit
from farm.store.evictions import Evictions
from farm.store.reader import MissingBlob, Query
from farm.store.upload_queue import UploadQueue
from farm.system.crashes import as_farm_error
from farm.system.files import as_text
from farm.system.logging import log
from farm.system.process import Supervisor
from farm.system.text import printable
from workers.capacity import Capacity
from workers.execute.compile import run_compile
from workers.execute.execution import Abandoned, Execution, KeyUploads, Workplace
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
        services: Services,
        name: str,
        scratch: Path,
        supervisor: Supervisor,
        capacity: Capacity,
        store_fails: Callable[[], bool],
    ) -> None:
        """If `store_fails`, the worker pauses, and a step that has failed on the store goes back."""
        settings, store, caches = services.settings, services.carrier, services.caches
        writer = services.bucket_writer if services.is_remote else None
        queue = UploadQueue(lambda error: log.warning("key_not_cached", cause=str(error)))
        uploads = KeyUploads(writer, queue) if writer else None
        copies = InputCache(store, scratch / "inputs", settings.input_cache_limit)
        inputs = lru_cache(maxsize=512)(partial(store.get_model, Inputs))
        folders = RunFolders(scratch)
        disk = ScratchDisk(scratch, settings.min_free_disk, copies, folders, supervisor)
        self.workplace = Workplace(
            name, store, caches, uploads, scratch, copies, folders, supervisor, inputs, disk
        )
        self.open_watcher = OpenWatcher(scratch)
        self._settings, self._store, self._capacity = settings, store, capacity
        self._store_fails = store_fails
        self._withheld = cache(partial(withheld_variables, settings.toolkit_env, settings.pass_env))

    def run(self, execution: Execution) -> Outcome:
        is_compile, reusable, began = execution.needs.kind == "compile", False, time.monotonic()
        folder = self.workplace.folders.spare() if is_compile else self.workplace.folders.new()
        try:
            outcome = self._try(execution, folder)
            if outcome.fault and self.workplace.disk.was_filled_by_another(folder, began):
                raise Abandoned
            if outcome.fault == "store" and self._store_fails():
                raise Abandoned
            # So a build ends only when its keys are saved too.
            if (uploads := self.workplace.uploads) and (
                failure := uploads.queue.wait_for(execution.key_pack)
            ):
                outcome.warnings.append(f"Tiling keys were not saved. {failure}")
            reusable = is_compile and not outcome.fault
            return outcome
        except Abandoned:
            # The next attempt starts as soon as this one is handed back, and must find its keys.
            if uploads := self.workplace.uploads:
                uploads.queue.wait_for(execution.key_pack)
            raise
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
        query = Query.of(action, Evictions(dict(execution.ticket.evictions)))
        if execution.ticket.cache == "use" and (hit := self._look_up(query)):
            return Outcome(result=hit.result, reused=True, cached_as=hit.key, cache_from=hit.source)
        result = make()
        if execution.abort.is_set():
            raise Abandoned
        # What a killed program was writing may be cut short.
        if execution.ticket.cache == "off" or execution.leftovers or execution.unhashed_path:
            return _outcome(execution, result=result)
        try:
            if execution.ticket.cache == "refresh" and action.fingerprint:
                # The submitter could not look it up, so its mark may be too early for it.
                self._store.delete_results([action])
            # A run that lost its lease may end after the one that took its place, whose result then stands.
            if not self._store.look_up([query])[0]:
                self._store.put_results([(action, result)])
        except FarmError as error:
            execution.warnings.append(f"A result was not cached. {error}")
        return _outcome(execution, result=result, cached_as=query.keys.of(result))

    def _look_up(self, query: Query) -> Hit | None:
        """Another build may have finished it meanwhile. And with a fingerprint, only now is its key known."""
        if not query.action.fingerprint:
            return Caches(self._store, self.workplace.scratch).look_up([query])[0]
        caches = self.workplace.caches
        evictions = caches.evictions.on_worker(query.action, query.evictions.times)
        (hit,) = caches.look_up([query._replace(evictions=evictions)])
        if hit and caches.own is not self._store:
            self._store.copy_from(caches.own, "blobs", list(self._store.missing(hit.result.blobs)))
        return hit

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
        (stored_log,) = self._store.put(execution.log.encode())
        diagnostics, message = excerpt(execution.log), str(failure)
        if execution.needs.kind == "compile" and (namespaces := execution.installation.for_compiles):
            message = ". ".join(filter(None, [message, advice_on_files(namespaces.view, execution.log)]))
        return _outcome(
            execution,
            fault=failure.fault,
            message=message,
            diagnostics=diagnostics,
            log=stored_log,
            withheld_variables=self._withheld() if failure.fault in POSSIBLE_HOST_FAULTS else [],
        )


def _outcome(execution: Execution, **verdict: Any) -> Outcome:
    warnings = list(execution.warnings)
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
        key_pack=execution.key_pack,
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
