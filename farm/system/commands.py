"""Runs commands on the submitter's host, so that none outlives its time limit or farm."""

import contextlib
import os
import shlex
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from farm.errors import Cancelled, InputError
from farm.report.formatting import duration
from farm.system.guardian import Guardian, kill_group
from farm.system.logging import redact

SECRET_VARIABLES = ("FARM_REDIS_URL", "FARM_STORE")
STDERR = 2
POLL_SECONDS = 0.05
GRACE_SECONDS = 5
TAIL_BYTES = 8192
TAIL_LINES = 20


class CommandFailed(InputError):
    def __init__(self, message: str, tail: str = "", *, timed_out: bool = False) -> None:
        super().__init__(redact(message))
        self.tail = redact(tail)
        self.timed_out = timed_out


@dataclass
class Commands:
    """Runs one command at a time, from any thread."""

    timeout: float
    variables: Mapping[str, str]
    _stopping: threading.Event = field(default_factory=threading.Event)
    _busy: threading.Lock = field(default_factory=threading.Lock)

    def run(
        self, args: Sequence[str], cwd: Path, log: Path | None = None, stdin: Path = Path(os.devnull)
    ) -> None:
        """With no log, the output goes to stderr."""
        if log:
            log.parent.mkdir(parents=True, exist_ok=True)
        with self._busy, self._started(args, cwd, log, stdin) as process:
            in_time = _ends_within(process, self.timeout, self._stopping)
        if self._stopping.is_set():
            raise Cancelled("Interrupted.")
        if not in_time or process.returncode:
            ending = _ending(process.returncode) if in_time else self._too_long()
            message = f"`{shlex.join(args)}` {ending}. Its output is {f'in {log}' if log else 'above'}."
            raise CommandFailed(message, _tail(log) if log else "", timed_out=not in_time)

    def stop(self) -> None:
        """Ends the command that another thread is running, and returns once it has gone."""
        self._stopping.set()
        with self._busy:
            return

    def _too_long(self) -> str:
        return f"was stopped after {duration(self.timeout)}, the command_timeout"

    @contextlib.contextmanager
    def _started(
        self, args: Sequence[str], cwd: Path, log: Path | None, stdin: Path
    ) -> Iterator[subprocess.Popen[bytes]]:
        given = {**os.environ, **self.variables, "PWD": str(cwd)}
        env = {name: value for name, value in given.items() if name.upper() not in SECRET_VARIABLES}
        with contextlib.closing(Guardian(Path(tempfile.mkdtemp(prefix="farm-")))) as guardian:
            with open(stdin, "rb") as source, open(log or os.dup(STDERR), "wb") as output:
                try:
                    process = subprocess.Popen(
                        args,
                        cwd=cwd,
                        env=env,
                        stdin=source,
                        stdout=output,
                        stderr=output,
                        start_new_session=True,
                    )
                except OSError as error:
                    raise CommandFailed(
                        f"Cannot run {args[0]} in {cwd}: {error.strerror}. Correct the command."
                    ) from error
            guardian.watch(process.pid)
            try:
                yield process
            finally:
                # A command that ended by itself may leave work behind, as `mail` does its delivery.
                if process.poll() is None:
                    _end_group(process)
                guardian.forget(process.pid)


def _ends_within(process: subprocess.Popen[bytes], seconds: float, stopping: threading.Event) -> bool:
    """It leaves the process unreaped, so that its group's id cannot be reused before the group is killed."""
    deadline = time.monotonic() + seconds
    while not os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT | os.WNOHANG):
        if stopping.wait(POLL_SECONDS) or time.monotonic() > deadline:
            return False
    return True


def _end_group(process: subprocess.Popen[bytes]) -> None:
    """SIGTERM comes first, so that git and make can remove their locks and half-written files."""
    try:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGTERM)
        _ends_within(process, GRACE_SECONDS, threading.Event())
    finally:
        kill_group(process.pid)
        process.wait()


def _ending(status: int) -> str:
    return f"exited with {status}" if status > 0 else f"died of signal {-status}"


def _tail(log: Path) -> str:
    with open(log, "rb") as file:
        start = file.seek(max(0, log.stat().st_size - TAIL_BYTES))
        lines = file.read().decode(errors="replace").splitlines()
    # The end of a line that was cut could hold a password that `redact` no longer recognises.
    return "\n".join(lines[1 if start else 0 :][-TAIL_LINES:])
