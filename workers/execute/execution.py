"""One attempt at one ticket: filling a sandbox, running a program in it, and storing what it made."""

import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from farm.action import Action, File, Inputs, KeyCounts, Result, digest_of
from farm.board.messages import Fault, Needs, Ticket
from farm.journal import SlotUse
from farm.store.store import Store
from farm.system import host
from farm.system.guardian import kill_within
from farm.system.process import Ended, Launch, Supervisor, Watch
from workers.capabilities import Capabilities
from workers.execute.input_cache import InputCache
from workers.execute.log_file import read_clipped
from workers.execute.sandbox import Failed, RunFolders, Sandbox, arrange

NEARLY_FULL_BYTES = 1 << 20
# How a shell reports a child that died of SIGKILL.
KILLED_STATUS = 128 + signal.SIGKILL


class Abandoned(Exception):
    """The execution was aborted, or its toolkit changed, so nothing that it made can be trusted."""


class Workplace(NamedTuple):
    """What all the executions of a worker share."""

    worker: str
    store: Store
    scratch: Path
    cache: InputCache
    folders: RunFolders
    supervisor: Supervisor
    inputs: Callable[[str], Inputs]

    def disk_is_full(self) -> bool:
        return host.free_disk(self.scratch) < NEARLY_FULL_BYTES

    def command(self, sandbox: Sandbox, capabilities: Capabilities, home: Path | None = None) -> Launch:
        private = {"HOME": str(home or self.scratch / "home"), "TMPDIR": str(temporary_folder(sandbox))}
        return sandbox.command({**capabilities.env, **private})


@dataclass
class Execution:
    """Its log and its TMPDIR lie beside its sandbox."""

    ticket: Ticket
    needs: Needs
    capabilities: Capabilities
    workplace: Workplace
    # Runs asc_opc, and sees to its tiling keys. Without it, asc_opc compiles them one after another.
    run_with_keys: Callable[["Execution", Sandbox, Launch], Ended] | None = None
    abort: threading.Event = field(default_factory=threading.Event)
    # Of the last program that it ran.
    log: str = ""
    status: int = 0
    seconds: float = 0
    memory: int = 0
    tiling_keys: KeyCounts | None = None
    slot_uses: list[SlotUse] = field(default_factory=list)
    key_failure: Failed | None = None

    def fill(self, sandbox: Sandbox, *folders: str, writable: bool) -> None:
        inputs = self.workplace.inputs(sandbox.action.inputs)
        sandbox.fill(inputs, self.workplace.cache, *folders, writable=writable)
        arrange(temporary_folder(sandbox))

    def new_watch(self) -> Watch:
        return Watch(self.ticket.timeout, self.abort)

    def run(self, sandbox: Sandbox, command: Launch, watch: Watch | None = None) -> Ended:
        is_job = sandbox.action.kind == "job"
        self._check_still_valid(sandbox.action, until=0)
        with open(log_path(sandbox), "w+b") as log:
            try:
                ended = self.workplace.supervisor.run(command, log, watch or self.new_watch())
            except (OSError, ValueError) as error:
                fault: Fault = "source" if is_job else "host"
                cause = getattr(error, "strerror", error)
                raise Failed(fault, sandbox.anonymise(f"cannot run {command.args[0]!r}: {cause}")) from error
            if is_job or ended.status:
                kill_within(sandbox.root.parent)
            self.log = sandbox.anonymise(read_clipped(log))
        self.status, self.seconds, self.memory = ended.status, ended.seconds, ended.memory
        # No change restores a file's stamp, so one look at the end covers the whole run.
        self._check_still_valid(sandbox.action, until=time.monotonic())
        # The compiler goes on without its tiling library, and any program might without any input.
        if not ended.timed_out:
            sandbox.check_inputs(self.workplace.cache)
        return ended

    def store_result(self, files: Iterable[tuple[str, bytes, bool]], *, opened: bool = True) -> Result:
        log, outputs = self.log.encode(), {}

        def blobs() -> Iterator[tuple[str, bytes]]:
            yield digest_of(log), log
            for path, data, executable in files:
                outputs[path] = File(digest=digest_of(data), executable=executable)
                yield outputs[path].digest, data

        self.workplace.store.put_blobs(blobs())
        return Result(
            action=self.ticket.action,
            outputs=outputs,
            log=digest_of(log),
            opened_watched=opened,
            worker=self.workplace.worker,
            seconds=round(self.seconds + (self.tiling_keys.cached_seconds if self.tiling_keys else 0), 3),
            memory=self.memory,
            tiling_keys=self.tiling_keys,
        )

    def _check_still_valid(self, action: Action, *, until: float) -> None:
        if self.abort.is_set() or (action.toolkit and not self.capabilities.has(action.toolkit, until=until)):
            raise Abandoned


def log_path(sandbox: Sandbox) -> Path:
    return sandbox.root.with_name("log")


def temporary_folder(sandbox: Sandbox) -> Path:
    return sandbox.root.with_name("tmp")
