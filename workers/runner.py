"""Runs one ticket's action and stores what it made. It knows nothing of the board."""

import functools
import itertools
import os
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from farm.action import Action, File, Inputs, Result, digest_of
from farm.board.messages import Fault, Needs, Outcome, Ticket
from farm.cann.compiler import CALL_ENV, excerpt
from farm.cann.steps import LIST_FILE, OUTPUT_FOLDER, make_list
from farm.cann.verify import kernel_files
from farm.errors import FarmError
from farm.files import remove_tree
from farm.settings import Settings
from farm.store.store import MissingBlob, Store
from workers import host
from workers.capacity import Capacity
from workers.equipment import Equipment
from workers.guardian import kill_within
from workers.input_cache import InputCache
from workers.job import exclusive_command
from workers.log_file import read_clipped
from workers.opens import Opens
from workers.process import Command, Ended, Supervisor
from workers.sandbox import BadOutput, Sandbox
from workers.verdict import Verdict, judge_compile, judge_job

NEARLY_FULL_BYTES = 1 << 20
UPLOAD_BATCH_BYTES = 8 << 20


class Abandoned(Exception):
    """The run was aborted, or its toolkit changed, so nothing that it made can be trusted."""


class _Failed(Exception):
    def __init__(self, fault: Fault, message: str) -> None:
        super().__init__(message)
        self.fault = fault


@dataclass
class Run:
    """One attempt at one ticket."""

    ticket: Ticket
    needs: Needs
    equipment: Equipment
    abort: threading.Event
    log: str = ""
    seconds: float = 0
    memory: int = 0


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
        self.cache = InputCache(store, scratch / "inputs", settings.input_cache_limit)
        self.opens = Opens(scratch)
        self._settings = settings
        self._name = name
        self._store = store
        self._scratch = scratch
        self._supervisor = supervisor
        self._capacity = capacity
        self._numbers = itertools.count(1)
        self._inputs = functools.lru_cache(maxsize=512)(functools.partial(store.get_model, Inputs))

    def run(self, run: Run) -> Outcome:
        folder = self._scratch / str(next(self._numbers))
        try:
            try:
                return self._run(run, folder)
            except (_Failed, BadOutput) as failure:
                (log,) = self._store.put(run.log.encode())
                fault = failure.fault if isinstance(failure, _Failed) else "source"
                figures = {"seconds": run.seconds, "memory": run.memory, "diagnostics": excerpt(run.log)}
                return Outcome.model_validate(
                    {"fault": fault, "message": str(failure), "log": log, **figures}
                )
        except MissingBlob as error:
            return Outcome(fault="missing", message=str(error))
        except FarmError as error:
            return Outcome(fault="store", message=str(error))
        except OSError as error:
            self.cache.clear()
            return Outcome(fault="host", message=f"{error.strerror}: {error.filename or self._scratch}")
        finally:
            remove_tree(folder)

    def _run(self, run: Run, folder: Path) -> Outcome:
        action = self._store.get_model(Action, run.ticket.action)
        sandbox = Sandbox(action, folder / "sandbox")
        if action.fingerprint:
            self._fill(sandbox)
            action = action.with_note("fingerprint", self._fingerprint(run, sandbox))
        # Another build may have finished it since this one's coordinator looked.
        if run.ticket.cache == "use" and (cached := self._store.look_up([action])[0]):
            return Outcome(result=cached, reused=True)
        if action.kind == "output_json":
            result = self._output_json(run, action)
        else:
            if not action.fingerprint:
                self._fill(sandbox)
            result = self._compile(run, sandbox) if action.kind == "compile" else self._job(run, sandbox)
        if run.abort.is_set():
            raise Abandoned
        if run.ticket.cache == "refresh":
            self._store.forget([action])
        if run.ticket.cache != "off":
            self._store.remember(action, result)
        return Outcome(result=result)

    def _compile(self, run: Run, sandbox: Sandbox) -> Result:
        action, output = sandbox.action, sandbox.root / OUTPUT_FOLDER
        output.mkdir()
        command = self._command(run, sandbox)
        command.env.update(CALL_ENV, TILINGKEY_PARALLEL_JOB=str(self._capacity.cores_per_slot))
        with self.opens.watching((sandbox.root / path).parent for path in action.watched) as was_opened:
            ended = self._execute(run, sandbox, command)
            opened = was_opened()
        _accept(judge_compile(ended, run.log, output, action.name, disk_is_full=self._disk_is_full()))
        dumps = [path for pattern in action.outputs for path in sandbox.matching(pattern)]
        return self._keep(run, sandbox.read([*kernel_files(output, action.name), *dumps]), opened=opened)

    def _job(self, run: Run, sandbox: Sandbox) -> Result:
        plain = self._command(run, sandbox)
        with exclusive_command(plain, run.needs, self._capacity, self._settings, run.abort) as command:
            if command is None:
                raise Abandoned
            ended = self._execute(run, sandbox, command)
        _accept(judge_job(ended, disk_is_full=self._disk_is_full()))
        matches = {pattern: sandbox.matching(pattern) for pattern in sandbox.action.outputs}
        if barren := [pattern for pattern, paths in matches.items() if not paths]:
            raise _Failed("source", f"the output pattern {barren[0]!r} matched no file")
        return self._keep(run, sandbox.read({path for paths in matches.values() for path in paths}))

    def _output_json(self, run: Run, action: Action) -> Result:
        start, files = time.monotonic(), self._store.get_model(Inputs, action.inputs).files
        contents = self._store.get_many([file.digest for file in files.values()])
        try:
            listing = make_list(action, dict(zip(files, contents, strict=True)))
        except ValueError as error:
            raise _Failed("source", str(error)) from error
        run.seconds = round(time.monotonic() - start, 3)
        return self._keep(run, [(LIST_FILE, listing, False)])

    def _fingerprint(self, run: Run, sandbox: Sandbox) -> str:
        command = self._command(run, sandbox)._replace(
            args=list(map(sandbox.expand, sandbox.action.fingerprint))
        )
        answer = sandbox.root.with_name("fingerprint")
        if verdict := judge_job(self._execute(run, sandbox, command, answer), disk_is_full=False):
            raise _Failed(verdict[0], f"fingerprint: {verdict[1]}")
        text = sandbox.anonymise(answer.read_text(errors="backslashreplace"))
        return digest_of(f"{os.uname().machine}\n{text}".encode())

    def _fill(self, sandbox: Sandbox) -> None:
        # A job gets copies, since one that runs as root could write through a link.
        sandbox.fill(self._inputs(sandbox.action.inputs), self.cache, writable=sandbox.action.kind == "job")
        sandbox.root.with_name("tmp").mkdir()

    def _command(self, run: Run, sandbox: Sandbox) -> Command:
        private = {"HOME": str(self._scratch / "home"), "TMPDIR": str(sandbox.root.with_name("tmp"))}
        return sandbox.command({**run.equipment.env, **private})

    def _execute(self, run: Run, sandbox: Sandbox, command: Command, stdout: Path | None = None) -> Ended:
        action = sandbox.action
        self._check_still_valid(run, action)
        log_path = sandbox.root.with_name("log")
        with open(log_path, "w+b") as log, open(stdout or os.devnull, "wb") as answer:
            try:
                ended = self._supervisor.run(
                    command, answer if stdout else log, log, run.ticket.timeout, run.abort
                )
            except (OSError, ValueError) as error:
                fault: Fault = "source" if action.kind == "job" else "host"
                cause = getattr(error, "strerror", error)
                raise _Failed(fault, sandbox.anonymise(f"cannot run {command.args[0]!r}: {cause}")) from error
            if action.kind == "job" or ended.status:
                kill_within(sandbox.root.parent)
            run.log, run.seconds, run.memory = (
                sandbox.anonymise(read_clipped(log)),
                ended.seconds,
                ended.memory,
            )
        self._check_still_valid(run, action)
        return ended

    def _check_still_valid(self, run: Run, action: Action) -> None:
        if run.abort.is_set() or (action.toolkit and not run.equipment.has(action.toolkit)):
            raise Abandoned

    def _disk_is_full(self) -> bool:
        return host.free_disk(self._scratch) < NEARLY_FULL_BYTES

    def _keep(self, run: Run, files: Iterable[tuple[str, bytes, bool]], *, opened: bool = True) -> Result:
        log = run.log.encode()
        outputs, batch, size = {}, {digest_of(log): log}, 0
        for path, data, executable in files:
            outputs[path] = File(digest=digest_of(data), executable=executable)
            batch[outputs[path].digest] = data
            size += len(data)
            if size > UPLOAD_BATCH_BYTES:
                self._store.save("blobs", batch)
                batch, size = {}, 0
        self._store.save("blobs", batch)
        return Result(
            action=run.ticket.action,
            outputs=outputs,
            log=digest_of(log),
            opened_watched=opened,
            worker=self._name,
            seconds=run.seconds,
            memory=run.memory,
        )


def _accept(verdict: Verdict) -> None:
    if verdict:
        raise _Failed(*verdict)
