"""Runs programs, each in a process group of its own, and watches their time and memory."""

import contextlib
import errno
import os
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO, NamedTuple

import psutil

from farm.system.guardian import Guardian, kill_group

SWEEP_SECONDS = 0.5
RESET_PEAK = b"5"


class Launch(NamedTuple):
    args: list[str]
    env: dict[str, str]
    cwd: str
    cores: Sequence[int] = ()
    # Descriptors that the program inherits.
    locks: Sequence[int] = ()


class Ended(NamedTuple):
    # Negative for a signal.
    status: int
    timed_out: bool
    seconds: float
    memory: int


@dataclass
class _Running:
    deadline: float
    abort: threading.Event
    peak: int = 0
    timed_out: bool = False


@dataclass
class Supervisor:
    guardian: Guardian
    memory_in_use: int = 0
    _groups: dict[int, _Running] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def __post_init__(self) -> None:
        threading.Thread(target=self._watch, name="supervisor", daemon=True).start()

    def run(
        self, command: Launch, stdout: IO[bytes], stderr: IO[bytes], timeout: float, abort: threading.Event
    ) -> Ended:
        start = time.monotonic()
        _forget_own_peak()
        process = _spawn(command, stdout, stderr)
        self.guardian.watch(process.pid)
        with self._lock:
            running = self._groups[process.pid] = _Running(start + timeout, abort)
        # The leader is not reaped until its group is dead, so that the group's id cannot be reused.
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        with self._lock:
            del self._groups[process.pid]
        kill_group(process.pid)
        self.guardian.forget(process.pid)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        # Sampling sees processes added up; the kernel sees a single one's peak, however brief.
        memory = max(running.peak, usage.ru_maxrss << 10)
        return Ended(process.returncode, running.timed_out, round(time.monotonic() - start, 3), memory)

    def enforce(self) -> None:
        """Kills the groups that are aborted or out of time."""
        with self._lock:
            for group, running in self._groups.items():
                running.timed_out = time.monotonic() > running.deadline
                if running.timed_out or running.abort.is_set():
                    kill_group(group)

    def _watch(self) -> None:
        while True:
            time.sleep(SWEEP_SECONDS)
            self.enforce()
            self._measure()

    def _measure(self) -> None:
        """One pass over all processes, which costs far less than asking each leader for its children."""
        groups = dict(self._groups)
        sizes = dict.fromkeys(groups, 0)
        for pid in psutil.pids() if groups else ():
            with contextlib.suppress(OSError, psutil.Error):
                if (group := os.getpgid(pid)) in sizes:
                    sizes[group] += psutil.Process(pid).memory_info().rss
        for group, size in sizes.items():
            groups[group].peak = max(groups[group].peak, size)
        self.memory_in_use = sum(sizes.values())


def _forget_own_peak() -> None:
    """A child's peak memory starts at the worker's, which reading one large library would raise for good."""
    with contextlib.suppress(OSError), open("/proc/self/clear_refs", "wb", buffering=0) as control:
        control.write(RESET_PEAK)


def _spawn(command: Launch, stdout: IO[bytes], stderr: IO[bytes]) -> subprocess.Popen[bytes]:
    deadline = time.monotonic() + 1
    while True:
        try:
            with _pinned(command.cores):
                return subprocess.Popen(
                    command.args,
                    env=command.env,
                    cwd=command.cwd,
                    stdin=subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=stderr,
                    pass_fds=command.locks,
                    start_new_session=True,
                )
        except OSError as error:
            # A program just copied is "busy" while another thread's new child still has it open.
            if error.errno != errno.ETXTBSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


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
