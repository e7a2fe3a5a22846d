"""One attempt at one ticket: filling a sandbox, running a program in it, and storing what it made."""

import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from farm.action import Action, File, Inputs, Result, TilingKeyCounts, digest_of
from farm.board.messages import Needs, Ticket
from farm.cann.compiler.log import ClippedLog
from farm.journal import SlotUse
from farm.store.bucket_writer import BucketWriter
from farm.store.caches import Caches
from farm.store.pins import UNHEARD_SECONDS
from farm.store.store import Store
from farm.store.upload_queue import UploadQueue
from farm.system.content import Content, size_of
from farm.system.guardian import kill_within
from farm.system.namespaces import StartFailure
from farm.system.process import Ended, Launch, Supervisor, Watch
from farm.system.text import counted, size
from workers.execute.growing_log import GrowingLog
from workers.execute.input_cache import InputCache
from workers.execute.installation import Installation
from workers.execute.run_folders import RunFolders
from workers.execute.sandbox import Failed, Sandbox
from workers.execute.scratch_disk import ScratchDisk

# How a shell reports a child that died of SIGKILL.
KILLED_STATUS = 128 + signal.SIGKILL
# A path within the sandbox, and what is there.
Output = tuple[str, File, Content]


class Abandoned(Exception):
    """The execution was aborted, or its toolkit changed, so nothing that it made can be trusted."""


class KeyUploads(NamedTuple):
    writer: BucketWriter
    queue: UploadQueue


class Workplace(NamedTuple):
    """What all the executions of a worker share."""

    worker: str
    # It carries files between this worker and the others.
    store: Store
    # That store or its local tier, and the stores of `cache_from`.
    caches: Caches
    # Only on a farm whose store is a bucket.
    uploads: KeyUploads | None
    scratch: Path
    cache: InputCache
    folders: RunFolders
    supervisor: Supervisor
    inputs: Callable[[str], Inputs]
    disk: ScratchDisk

    def run(self, sandbox: Sandbox, launch: Launch, log: ClippedLog, watch: Watch) -> Ended:
        """Runs one program in a sandbox. It fails if that cannot start, or fills the disk."""
        folder = sandbox.folder
        folder.watches.add(watch)
        try:
            ended = self.supervisor.run(launch, log.write, watch)
        except (OSError, ValueError) as error:
            raise _not_started(
                sandbox, launch, StartFailure("program", str(getattr(error, "strerror", error)))
            ) from None
        finally:
            folder.watches.remove(watch)
        if (
            launch.namespaces
            and ended.status
            and (failure := launch.namespaces.failure_to_start(ended.status, log.text))
        ):
            raise _not_started(sandbox, launch, failure)
        self.disk.look()
        if room := folder.when_stopped:
            written = f"{size(room.bytes)} there, in {counted(room.files, 'file')}"
            raise Failed("host", f"the scratch disk is full, after it wrote {written}")
        return ended


def _not_started(sandbox: Sandbox, launch: Launch, failure: StartFailure) -> Failed:
    cause = sandbox.anonymise(failure.cause)
    if failure.of == "joining":
        return Failed("killed", f"the process that keeps its sandbox open has been killed: {cause}")
    if failure.of == "namespaces":
        return Failed("host", f"the sandbox cannot be isolated: {cause}")
    text = sandbox.anonymise(f"cannot run {launch.args[0]!r}: {cause}")
    return Failed("source" if sandbox.action.kind == "job" else "host", text)


class KeyRunner(Protocol):
    def run(self, sandbox: Sandbox, command: Launch) -> Ended:
        """Runs asc_opc, and sees to its tiling keys."""

    def discard_keys(self) -> bool:
        """Removes the last run's keys from the cache. Returns whether it had not compiled them all itself.

        The next run then does.
        """

    def workers_whose_keys_differed(self) -> list[str]:
        """The other workers whose discarded keys differ from those of the run after that."""

    def save_pack(self) -> None:
        """For after the last run, however that has ended."""


@dataclass
class Execution:
    ticket: Ticket
    needs: Needs
    installation: Installation
    workplace: Workplace
    # Without it, asc_opc compiles its tiling keys one after another.
    keys: KeyRunner | None = None
    # Tells the users who wait for it.
    say: Callable[[str], None] = lambda _: None
    # Tells them that it waits for "cores" or "devices" on this host, and why. With no text, it goes on.
    say_held_up: Callable[[str, str], None] = lambda *_: None
    # Lets the next step start while this one's files go to a bucket.
    leave_slot: Callable[[], None] = lambda: None
    abort: threading.Event = field(default_factory=threading.Event)
    # When the board heard that it had started.
    began: float = field(default_factory=time.monotonic)
    growing_log: GrowingLog | None = None
    # Of the last program that it ran.
    log: str = ""
    status: int = 0
    seconds: float = 0
    memory: int = 0
    tiling_keys: TilingKeyCounts | None = None
    slot_uses: list[SlotUse] = field(default_factory=list)
    # If keys were cached or repeated, that is not `seconds`.
    seconds_from_scratch: float = 0
    # These two are as in `Result`.
    key_pack: str | None = None
    keys_made_at: dict[str, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    key_failure: Failed | None = None
    refused_keys_of: list[str] = field(default_factory=list)
    # What a command of a key names, and no digest covers. The result is then not cached.
    unhashed_path: str = ""
    # Of a job: the programs that it left running, and what it had made if it failed.
    leftovers: tuple[str, ...] = ()
    partial_outputs: dict[str, File] = field(default_factory=dict)

    def fill(self, sandbox: Sandbox, *folders: str, writable: bool) -> None:
        inputs = self.workplace.inputs(sandbox.action.inputs)
        sandbox.fill(inputs, self.workplace.cache, *folders, writable=writable)

    def add_to_log(self, text: str) -> None:
        if self.growing_log:
            self.growing_log.write(text.encode(errors="replace"))

    def new_watch(self) -> Watch:
        return Watch(self.ticket.timeout, self.abort)

    def run(self, sandbox: Sandbox, command: Launch, watch: Watch | None = None) -> Ended:
        self._check_still_valid(sandbox.action, until=0)
        self.growing_log = log = GrowingLog(sandbox.anonymise)
        try:
            ended = self.workplace.run(sandbox, command, log, watch or self.new_watch())
        finally:
            self.log = sandbox.anonymise(log.text)
            # In namespaces, nothing outlives the program.
            if not command.namespaces:
                self.workplace.supervisor.kill_leftovers()
                # A job may run a farm of its own, which gives its programs other marks.
                if sandbox.action.kind == "job":
                    kill_within(sandbox.folder.path)
            # No change restores a file's stamp, so one look at the end covers the whole run.
            self._check_still_valid(sandbox.action, until=time.monotonic())
        self.status, self.seconds, self.memory = ended.status, ended.seconds, ended.memory
        # The compiler goes on without its tiling library, and any program might without any input.
        if not ended.timed_out:
            sandbox.check_inputs(self.workplace.cache)
        return ended

    def store_files(self, read: Callable[[], Iterable[Output]]) -> dict[str, File]:
        """With the log. No pin covers them yet, so after a slow upload it repeats what a sweep has taken."""
        log, store = self.log.encode(), self.workplace.store
        stored: dict[str, File] = {}

        def blobs() -> Iterator[tuple[str, Content]]:
            yield digest_of(log), log
            for path, file, content in read():
                stored[path] = file
                yield file.digest, content

        if self.workplace.uploads:
            self.leave_slot()
        began = time.monotonic()
        store.save_each("blobs", blobs())
        is_slow = time.monotonic() - began > UNHEARD_SECONDS / 2
        if is_slow and (lost := store.missing([digest_of(log), *(file.digest for file in stored.values())])):
            store.save_each("blobs", (blob for blob in blobs() if blob[0] in lost))
        return stored

    def store_result(self, read: Callable[[], Iterable[Output]], *, opened: bool = True) -> Result:
        sizes: dict[str, int] = {}

        def measured() -> Iterator[Output]:
            for output in read():
                path, _, content = output
                sizes[path] = size_of(content)
                yield output

        outputs = self.store_files(measured)
        return Result(
            action=self.ticket.action,
            outputs=outputs,
            log=digest_of(self.log.encode()),
            opened_watched=opened,
            worker=self.workplace.worker,
            seconds=round(self.seconds_from_scratch or self.seconds, 3),
            memory=self.memory,
            object_bytes=sum(size for path, size in sizes.items() if path.endswith(".o")),
            tiling_keys=self.tiling_keys,
            key_pack=self.key_pack,
            made_at=self.ticket.made_at,
            keys_made_at=self.keys_made_at,
        )

    def _check_still_valid(self, action: Action, *, until: float) -> None:
        if self.abort.is_set() or (
            action.toolkit and not self.installation.has_toolkit_of(action, until=until)
        ):
            raise Abandoned
