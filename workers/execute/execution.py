"""One attempt at one ticket: filling a sandbox, running a program in it, and storing what it made."""

import functools
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from farm.action import Action, File, Inputs, Result, digest_of
from farm.board.messages import Fault, Needs, Ticket
from farm.store.store import Store
from farm.system import host
from farm.system.guardian import kill_within
from farm.system.process import Ended, Launch, Supervisor
from workers.capabilities import Capabilities
from workers.execute.input_cache import InputCache
from workers.execute.log_file import read_clipped
from workers.execute.sandbox import Sandbox, arrange

NEARLY_FULL_BYTES = 1 << 20
UPLOAD_BATCH_BYTES = 8 << 20


@dataclass
class Execution:
    ticket: Ticket
    needs: Needs
    capabilities: Capabilities
    abort: threading.Event
    log: str = ""
    seconds: float = 0
    memory: int = 0


class Abandoned(Exception):
    """The run was aborted, or its toolkit changed, so nothing that it made can be trusted."""


class Failed(Exception):
    def __init__(self, fault: Fault, message: str) -> None:
        super().__init__(message)
        self.fault = fault


class Executor:
    """A run's folder holds its sandbox, and beside that its log and its TMPDIR."""

    def __init__(
        self, name: str, store: Store, scratch: Path, cache: InputCache, supervisor: Supervisor
    ) -> None:
        self.store = store
        self.scratch = scratch
        self._name = name
        self._cache = cache
        self._supervisor = supervisor
        self._inputs = functools.lru_cache(maxsize=512)(functools.partial(store.get_model, Inputs))

    def fill(self, sandbox: Sandbox, *folders: str, writable: bool) -> None:
        sandbox.fill(self._inputs(sandbox.action.inputs), self._cache, *folders, writable=writable)
        arrange(sandbox.root.with_name("tmp"))

    def command(self, run: Execution, sandbox: Sandbox, home: Path) -> Launch:
        private = {"HOME": str(home), "TMPDIR": str(sandbox.root.with_name("tmp"))}
        return sandbox.command({**run.capabilities.env, **private})

    def execute(self, run: Execution, sandbox: Sandbox, command: Launch) -> Ended:
        """Leaves the program's log, time and memory in `run`."""
        is_job = sandbox.action.kind == "job"
        _check_still_valid(run, sandbox.action, look_again=False)
        with open(log_path(sandbox), "w+b") as log:
            try:
                ended = self._supervisor.run(command, log, log, run.ticket.timeout, run.abort)
            except (OSError, ValueError) as error:
                fault: Fault = "source" if is_job else "host"
                cause = getattr(error, "strerror", error)
                raise Failed(fault, sandbox.anonymise(f"cannot run {command.args[0]!r}: {cause}")) from error
            if is_job or ended.status:
                kill_within(sandbox.root.parent)
            run.log = sandbox.anonymise(read_clipped(log))
        run.seconds, run.memory = ended.seconds, ended.memory
        # No change restores a file's stamp, so one look at the end covers the whole run.
        _check_still_valid(run, sandbox.action, look_again=True)
        # The compiler goes on without its tiling library, and any program might without any input.
        if not ended.timed_out:
            sandbox.check_inputs(self._cache)
        return ended

    def disk_is_full(self) -> bool:
        return host.free_disk(self.scratch) < NEARLY_FULL_BYTES

    def keep(
        self, run: Execution, files: Iterable[tuple[str, bytes, bool]], *, opened: bool = True
    ) -> Result:
        log = run.log.encode()
        outputs, batch, size = {}, {digest_of(log): log}, 0
        for path, data, executable in files:
            outputs[path] = File(digest=digest_of(data), executable=executable)
            batch[outputs[path].digest] = data
            size += len(data)
            if size > UPLOAD_BATCH_BYTES:
                self.store.save("blobs", batch)
                batch, size = {}, 0
        self.store.save("blobs", batch)
        return Result(
            action=run.ticket.action,
            outputs=outputs,
            log=digest_of(log),
            opened_watched=opened,
            worker=self._name,
            seconds=run.seconds,
            memory=run.memory,
        )


def log_path(sandbox: Sandbox) -> Path:
    return sandbox.root.with_name("log")


def _check_still_valid(run: Execution, action: Action, *, look_again: bool) -> None:
    if run.abort.is_set() or (
        action.toolkit and not run.capabilities.has(action.toolkit, look_again=look_again)
    ):
        raise Abandoned
