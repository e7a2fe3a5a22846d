"""Runs programs, each in a process group of its own, and watches their time and memory."""

import contextlib
import errno
import itertools
import os
import resource
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO, NamedTuple

import psutil

from farm.system.guardian import RLIMIT_LOCKS, Guardian, kill_group, kill_where, mark_of

SWEEP_SECONDS = 0.5
POLL_SECONDS = 0.01
RESET_PEAK = b"5"
Stream = IO[bytes] | int | None


class Launch(NamedTuple):
    args: list[str]
    env: dict[str, str]
    cwd: str
    cores: Sequence[int] = ()
    inherited_fds: Sequence[int] = ()
    # How long what it has started may go on after it has ended.
    leftover_seconds: float = 0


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
        self._process = _spawn(launch, stdin, output)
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
        self, seconds: float, gives_up: Callable[[], bool], also: Callable[[int], bool] = lambda _: False
    ) -> tuple[str, ...]:
        """For when the leader has ended. Returns the names of the programs that still run after that time."""
        deadline = time.monotonic() + seconds
        while seconds and (names := _programs_where(lambda pid: os.getpgid(pid) == self.id or also(pid))):
            if time.monotonic() > deadline or gives_up():
                return names
            time.sleep(5 * POLL_SECONDS)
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
        return Ended(code, False, self.seconds, usage.ru_maxrss << 10)


class Watch:
    """What the supervisor holds one program to, and what it has seen of it."""

    def __init__(self, timeout: float, abort: threading.Event) -> None:
        # The most memory that it has used for each slot that it held.
        self.peak, self.slots = 0, 1
        self.timed_out = self.stopped = self.has_ended = False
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
        threading.Thread(target=self._watch, name="supervisor", daemon=True).start()

    def run(self, launch: Launch, output: IO[bytes], watch: Watch) -> Ended:
        mark = self.guardian.marks[next(self._numbers) % len(self.guardian.marks)]
        self._running_marks.add(mark)
        try:
            return self._run(launch, output, watch, mark)
        finally:
            self._running_marks.remove(mark)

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

    def _run(self, launch: Launch, output: IO[bytes], watch: Watch, mark: int) -> Ended:
        _forget_own_peak()
        watch.set_clock(running=True)
        with self._starting, _marked(mark):
            group = ProcessGroup(launch, self.guardian, output)
        with self._lock:
            self._groups[group.id] = watch
            if watch.is_called_off:
                kill_group(group.id)
        group.status(wait=True)
        watch.has_ended = True
        with self._lock:
            del self._groups[group.id]
        seconds = group.seconds
        leftovers = group.wait_for_leftovers(
            launch.leftover_seconds,
            lambda: watch.timed_out or watch.is_called_off,
            also=lambda pid: mark_of(pid) == mark and os.getsid(pid) != os.getsid(0),
        )
        ended = group.end()._replace(seconds=seconds, leftovers=leftovers)
        # Sampling sees processes added up; the kernel sees a single one's peak, however brief.
        watch.peak = max(watch.peak, ended.memory)
        return ended._replace(timed_out=watch.timed_out, memory=watch.peak)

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
        """One pass over all processes, which costs far less than asking each leader for its children."""
        groups = dict(self._groups)
        sizes = dict.fromkeys(groups, 0)
        for pid in psutil.pids() if groups else ():
            with contextlib.suppress(OSError, psutil.Error):
                if (group := os.getpgid(pid)) in sizes:
                    sizes[group] += psutil.Process(pid).memory_info().rss
        for group, size in sizes.items():
            groups[group].peak = max(groups[group].peak, size // groups[group].slots)
        self.memory_in_use = sum(sizes.values())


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


def _forget_own_peak() -> None:
    """A child's peak memory starts at the worker's, which reading one large library would raise for good."""
    with contextlib.suppress(OSError), open("/proc/self/clear_refs", "wb", buffering=0) as control:
        control.write(RESET_PEAK)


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
