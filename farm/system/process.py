"""Runs programs, each in a process group of its own, and watches their time and memory."""

import contextlib
import errno
import itertools
import os
import resource
import select
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO, NamedTuple

import psutil

from farm.system.guardian import RLIMIT_LOCKS, Guardian, kill_group, kill_where, mark_of
from farm.system.namespaces import PROGRAM, Namespaces, SharedNamespaces

SWEEP_SECONDS = 0.5
POLL_SECONDS = 0.01
RESET_PEAK = b"5"
PIPE_BYTES = 1 << 16
BLOCK_BYTES = 512
# A program can enlarge its pipe so many times.
MAX_PIPE_GROWTH = 16
# The share of one core that handling one program's output may use. A program that prints more has to wait.
OUTPUT_SHARE = 0.1
Stream = IO[bytes] | int | None


class Launch(NamedTuple):
    args: list[str]
    env: dict[str, str]
    cwd: str
    cores: Sequence[int] = ()
    inherited_fds: Sequence[int] = ()
    # How long what it has started may go on after it has ended.
    leftover_seconds: float = 0
    # If it has some, the paths above are those that it sees there.
    namespaces: Namespaces | None = None

    def as_started(self) -> "Launch":
        """With bubblewrap in front, if it has namespaces."""
        if not self.namespaces:
            return self
        # These would make bubblewrap itself load other code. A setuid bubblewrap loses the second kind.
        inner = {name: value for name, value in self.env.items() if name.startswith(("LD_", "TMPDIR"))}
        env = {name: value for name, value in self.env.items() if name not in inner}
        return self._replace(args=self.namespaces.command(self.args, self.cwd, inner), env=env, cwd="/")


class Ended(NamedTuple):
    # Negative for a signal.
    status: int
    timed_out: bool
    seconds: float
    memory: int
    # The programs that it had started and that had to be killed, if they were waited for.
    leftovers: tuple[str, ...] = ()

    def describe(self) -> str:
        if self.timed_out:
            return f"timed out, and was stopped after {self.seconds:.0f} s"
        if self.status < 0:
            return f"died of signal {-self.status} ({signal.strsignal(-self.status)})"
        return f"exited {self.status}"


class ProcessGroup:
    """A program and all that it starts, which the guardian kills if this process dies.

    The leader is not reaped until `end`, so that the group's id cannot be reused before it is killed.
    """

    def __init__(
        self, launch: Launch, guardian: Guardian, output: Stream, stdin: Stream = subprocess.DEVNULL
    ) -> None:
        self._guardian, self._started = guardian, time.monotonic()
        self._namespaces = launch.namespaces
        self._process = _spawn(launch.as_started(), stdin, output)
        self.id, self.stdin = self._process.pid, self._process.stdin
        guardian.watch(self.id)

    @property
    def seconds(self) -> float:
        """Never 0, which a step's history takes to mean that it has not run."""
        return max(0.001, round(time.monotonic() - self._started, 3))

    def status(self, *, wait: bool = False) -> int | None:
        """The leader's, which is negative for a signal. None while it runs."""
        if self._process.returncode is not None:
            return self._process.returncode
        info = os.waitid(os.P_PID, self.id, os.WEXITED | os.WNOWAIT | (0 if wait else os.WNOHANG))
        if info is None:
            return None
        return info.si_status if info.si_code == os.CLD_EXITED else -info.si_status

    def ends_within(self, seconds: float, stopping: threading.Event | None = None) -> bool:
        deadline, stopping = time.monotonic() + seconds, stopping or threading.Event()
        while self.status() is None:
            if stopping.wait(POLL_SECONDS) or time.monotonic() > deadline:
                return False
        return True

    def wait_for_leftovers(
        self,
        seconds: float,
        gives_up: Callable[[], bool],
        also: Callable[[int], bool] = lambda _: False,
        pause: Callable[[float], None] = time.sleep,
    ) -> tuple[str, ...]:
        """For when the leader has ended. Returns the names of the programs that still run after that time."""

        def is_left(pid: int) -> bool:
            process = psutil.Process(pid)
            # In namespaces, orphans become children of bubblewrap's process, which is in the group.
            parent = process.ppid() if self._namespaces else 0
            in_group = any(os.getpgid(one) == self.id for one in (pid, parent) if one)
            return (in_group or also(pid)) and process.name() != PROGRAM

        deadline = time.monotonic() + seconds
        while seconds and (names := _programs_where(is_left)):
            if time.monotonic() > deadline or gives_up():
                return names
            pause(5 * POLL_SECONDS)
        return ()

    def end(self, grace: float = 0, *, leave_children: bool = False) -> Ended:
        """Kills the group, and reaps the leader. A running leader first gets SIGTERM and `grace` seconds.

        `leave_children` applies only if the leader has already ended.
        """
        is_running = self.status() is None
        try:
            if is_running and grace:
                kill_group(self.id, signal.SIGTERM)
                self.ends_within(grace)
        finally:
            if is_running or not leave_children:
                kill_group(self.id)
            self._guardian.forget(self.id)
            _, status, usage = os.wait4(self.id, 0)
            self._process.returncode = code = os.waitstatus_to_exitcode(status)
        if self._namespaces:
            code = self._namespaces.status_of_program(code)
            # Their first process ends after all the others. It is a child of a process that adopts orphans.
            with contextlib.suppress(ChildProcessError):
                usage = os.wait4(-self.id, 0)[2]
        return Ended(code, False, self.seconds, usage.ru_maxrss << 10)


class Watch:
    """What the supervisor holds one program to, and what it has seen of it."""

    def __init__(self, timeout: float, abort: threading.Event) -> None:
        # The most memory that it has used for each slot that it held.
        self.peak, self.slots = 0, 1
        self.timed_out = self.stopped = self.has_ended = False
        # The mark of the program that runs now.
        self.mark = 0
        self._abort = abort
        # The seconds that are left, and since when they have been running out. One value, for other threads.
        self._clock: tuple[float, float | None] = timeout, None

    def set_clock(self, *, running: bool) -> None:
        self._clock = self._seconds_left(), time.monotonic() if running else None

    def must_end(self) -> bool:
        self.timed_out = self._seconds_left() < 0
        return self.timed_out or self.is_called_off

    @property
    def is_called_off(self) -> bool:
        return self.stopped or self._abort.is_set()

    def _seconds_left(self) -> float:
        left, since = self._clock
        return left if since is None else left - (time.monotonic() - since)


class _Output:
    """Passes on what a program prints. Through a pipe, none of that can fill a disk."""

    def __init__(self, write: Callable[[bytes], None]) -> None:
        self._write, self._ready, self.is_open = write, select.poll(), True
        self._read_end, self._write_end = os.pipe()
        self._ready.register(self._read_end, select.POLLIN)

    @contextlib.contextmanager
    def write_end(self) -> Iterator[int]:
        try:
            yield self._write_end
        finally:
            os.close(self._write_end)

    def copy(self, wait: float) -> bool:
        """Returns whether there was anything within so many seconds."""
        if not (self.is_open and self._ready.poll(1000 * wait)):
            return False
        self.is_open = bool(data := os.read(self._read_end, PIPE_BYTES))
        began = time.thread_time()
        self._write(data)
        if (pause := (time.thread_time() - began) / OUTPUT_SHARE) > POLL_SECONDS:
            time.sleep(pause)
        return self.is_open

    def copy_for(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            (self.copy if self.is_open else time.sleep)(left)

    def close(self) -> None:
        """A daemon that is still to be killed may print more for ever, so only what is in the pipe counts."""
        for _ in range(MAX_PIPE_GROWTH):
            if not self.copy(0):
                break
        os.close(self._read_end)


@dataclass
class Supervisor:
    """Runs many groups at once, and holds each to its time limit."""

    guardian: Guardian
    memory_in_use: int = 0
    _groups: dict[int, Watch] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def __post_init__(self) -> None:
        self._numbers = itertools.count()
        self._running_marks: set[int] = set()
        self._starting = threading.Lock()
        # Only root can open this once the process keeps its memory private.
        self._own_peak = -1
        with contextlib.suppress(OSError):
            self._own_peak = os.open("/proc/self/clear_refs", os.O_WRONLY)
        threading.Thread(target=self._watch, name="supervisor", daemon=True).start()

    def run(self, launch: Launch, write: Callable[[bytes], None], watch: Watch) -> Ended:
        """`write` gets what it prints."""
        mark = self.guardian.marks[next(self._numbers) % len(self.guardian.marks)]
        self._running_marks.add(mark)
        try:
            with contextlib.closing(_Output(write)) as output:
                return self._run(launch, output, watch, mark)
        finally:
            self._running_marks.remove(mark)

    def shared(self, namespaces: Namespaces, cwd: str) -> SharedNamespaces:
        # The process that holds them must not get the mark of a program that is being started.
        return SharedNamespaces(namespaces, cwd, self._starting)

    def kill_leftovers(self) -> None:
        """Kills all that the programs which have ended had started, even outside their groups."""

        def is_left(pid: int) -> bool:
            mark = mark_of(pid)
            # This process bears a mark while it starts a program, and so may its other children.
            return (
                mark in self.guardian.marks
                and mark not in self._running_marks
                and os.getsid(pid) != os.getsid(0)
            )

        kill_where(is_left)

    def _run(self, launch: Launch, output: _Output, watch: Watch, mark: int) -> Ended:
        self._forget_own_peak()
        watch.set_clock(running=True)
        watch.mark = mark
        with output.write_end() as pipe, self._starting, _marked(mark):
            group = ProcessGroup(launch, self.guardian, pipe)
        with self._lock:
            self._groups[group.id] = watch
            if watch.is_called_off:
                kill_group(group.id)
        # A daemon may keep the pipe open.
        while output.is_open and group.status() is None:
            output.copy(SWEEP_SECONDS)
        group.status(wait=True)
        watch.has_ended = True
        with self._lock:
            del self._groups[group.id]
        seconds = group.seconds
        leftovers = group.wait_for_leftovers(
            launch.leftover_seconds,
            lambda: watch.timed_out or watch.is_called_off,
            also=lambda pid: mark_of(pid) == mark and os.getsid(pid) != os.getsid(0),
            pause=output.copy_for,
        )
        ended = group.end()._replace(seconds=seconds, leftovers=leftovers)
        # Sampling sees processes added up; the kernel sees a single one's peak, however brief.
        watch.peak = max(watch.peak, ended.memory)
        return ended._replace(timed_out=watch.timed_out, memory=watch.peak)

    def _forget_own_peak(self) -> None:
        """A child's peak memory starts at this process's, which one large file would raise for good."""
        with contextlib.suppress(OSError):
            os.write(self._own_peak, RESET_PEAK)

    def enforce(self) -> None:
        """Kills the groups that are aborted, stopped or out of time."""
        with self._lock:
            for group, watch in self._groups.items():
                if watch.must_end():
                    kill_group(group)

    def _watch(self) -> None:
        while True:
            time.sleep(SWEEP_SECONDS)
            self.enforce()
            self.measure()

    def measure(self) -> None:
        sizes = self._add_up(lambda pid: psutil.Process(pid).memory_info().rss)
        for watch, size in sizes.items():
            watch.peak = max(watch.peak, size // watch.slots)
        self.memory_in_use = sum(sizes.values())

    def deleted_bytes(self, device: int) -> dict[Watch, int]:
        """The room on that device of the files that each program has deleted and still has open."""
        seen = set()

        def of_process(pid: int) -> int:
            total = 0
            for number in os.listdir(f"/proc/{pid}/fd"):
                status = os.stat(f"/proc/{pid}/fd/{number}")
                if (status.st_dev, status.st_nlink) == (device, 0) and status.st_ino not in seen:
                    seen.add(status.st_ino)
                    total += status.st_blocks * BLOCK_BYTES
            return total

        return self._add_up(of_process)

    def _add_up(self, of_process: Callable[[int], int]) -> dict[Watch, int]:
        """One pass over all processes, which costs far less than asking each leader for its children."""
        groups = dict(self._groups)
        # An isolated job has left the group that it was started in.
        marks = {watch.mark: watch for watch in groups.values()}
        totals = dict.fromkeys(groups.values(), 0)
        for pid in psutil.pids() if groups else ():
            with contextlib.suppress(OSError, psutil.Error):
                if pid != os.getpid() and (watch := groups.get(os.getpgid(pid)) or marks.get(mark_of(pid))):
                    totals[watch] += of_process(pid)
        return totals


def _programs_where(condition: Callable[[int], bool]) -> tuple[str, ...]:
    """The names of live processes. It lists until no new one shows, since one may fork and exit meanwhile."""
    names, seen = set(), set[int]()
    while fresh := set(psutil.pids()) - seen:
        seen |= fresh
        for pid in fresh:
            with contextlib.suppress(OSError, psutil.Error):
                if condition(pid) and (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
                    names.add(process.name())
        if names:
            break
    return tuple(sorted(names))


def _spawn(launch: Launch, stdin: Stream, output: Stream) -> subprocess.Popen[bytes]:
    deadline = time.monotonic() + 1
    while True:
        try:
            with _pinned(launch.cores):
                return subprocess.Popen(
                    launch.args,
                    env=launch.env,
                    cwd=launch.cwd,
                    stdin=stdin,
                    stdout=output,
                    stderr=output,
                    pass_fds=launch.inherited_fds,
                    start_new_session=True,
                )
        except OSError as error:
            # A program just copied is "busy" while another thread's new child still has it open.
            if error.errno != errno.ETXTBSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


@contextlib.contextmanager
def _marked(mark: int) -> Iterator[None]:
    before = resource.getrlimit(RLIMIT_LOCKS)
    # With a hard limit, only the group and TMPDIR are left to know a program by.
    with contextlib.suppress(ValueError):
        resource.setrlimit(RLIMIT_LOCKS, (mark, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(RLIMIT_LOCKS, before)


@contextlib.contextmanager
def _pinned(cores: Sequence[int]) -> Iterator[None]:
    """Pins the calling thread alone, so that its child is pinned from its first instruction."""
    if not cores:
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)
