"""Runs commands on the submitter's host, so that none outlives its time limit or farm."""

import contextlib
import os
import secrets
import shlex
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from farm.errors import Cancelled, InputError
from farm.system.credentials import URL_VARIABLES
from farm.system.environment import users_environment
from farm.system.guardian import Guardian
from farm.system.logging import STDERR, redact
from farm.system.process import Launch, ProcessGroup
from farm.system.text import duration
from farm.system.threads import UnderWay

GRACE_SECONDS = 5
TAIL_BYTES = 8192
TAIL_LINES = 20


class CommandFailed(InputError):
    def __init__(
        self, message: str, tail: str = "", *, status: int | None = None, timed_out: bool = False
    ) -> None:
        """It has no status if it could not be started."""
        super().__init__(redact(message))
        self.tail = redact(tail)
        self.status, self.timed_out = status, timed_out


@dataclass
class Commands:
    """Runs commands from any threads."""

    timeout: float
    variables: Mapping[str, str]
    _stopping: threading.Event = field(default_factory=threading.Event)
    _running: UnderWay = field(default_factory=UnderWay)

    def run(
        self,
        args: Sequence[str],
        cwd: Path,
        log: Path | None = None,
        stdin: Path = Path(os.devnull),
        leftover_seconds: float = 0,
        variables: Mapping[str, str] = {},
    ) -> None:
        """It adds to the log, or writes to stderr. With `leftover_seconds`, its children must end too."""
        left: Sequence[str] = ()
        if log:
            log.parent.mkdir(parents=True, exist_ok=True)
        # This guardian has only a process group to guard, so its folder is never made and needs no room.
        with (
            self._running,
            contextlib.closing(Guardian(Path("/nowhere", secrets.token_hex(8)))) as guardian,
        ):
            if self._stopping.is_set():
                raise Cancelled("Interrupted.")
            group = self._start(args, cwd, guardian, log, stdin, variables)
            try:
                in_time = group.ends_within(self.timeout, self._stopping)
                if in_time:
                    left = group.wait_for_leftovers(leftover_seconds, self._stopping.is_set)
            finally:
                # The grace lets git and make remove their locks and half-written files. A command that
                # ended by itself may leave work behind, as `mail` does its delivery.
                status = group.end(GRACE_SECONDS, leave_children=not leftover_seconds).status
        if self._stopping.is_set():
            raise Cancelled("Interrupted.")
        if not in_time or status:
            ending = f"exited with {status}" if status > 0 else f"died of signal {-status}"
            ending = ending if in_time else f"was stopped after {duration(self.timeout)}, the command_timeout"
            message = f"`{shlex.join(args)}` {ending}. Its output is {f'in {log}' if log else 'above'}."
            raise CommandFailed(message, _tail(log) if log else "", status=status, timed_out=not in_time)
        if left:
            raise CommandFailed(
                f"`{shlex.join(args)}` left {', '.join(left)} running, which was killed after "
                f"{duration(leftover_seconds)}. Make the command wait for what it starts."
            )

    def stop(self) -> None:
        """Ends the commands that other threads are running, and returns once they have gone."""
        self._stopping.set()
        self._running.wait_for_all()

    def _start(
        self,
        args: Sequence[str],
        cwd: Path,
        guardian: Guardian,
        log: Path | None,
        stdin: Path,
        more: Mapping[str, str],
    ) -> ProcessGroup:
        given = {**users_environment(), **self.variables, **more, "PWD": str(cwd)}
        env = {name: value for name, value in given.items() if name.upper() not in URL_VARIABLES}
        with open(stdin, "rb") as source, open(log or os.dup(STDERR), "ab" if log else "wb") as output:
            try:
                return ProcessGroup(Launch(list(args), env, str(cwd)), guardian, output, source)
            except OSError as error:
                raise CommandFailed(
                    f"Cannot run {args[0]} in {cwd}: {error.strerror}. Correct the command."
                ) from error


def _tail(log: Path) -> str:
    with open(log, "rb") as file:
        start = file.seek(max(0, log.stat().st_size - TAIL_BYTES))
        lines = file.read().decode(errors="replace").splitlines()
    # The end of a line that was cut could hold a password that `redact` no longer recognises.
    return "\n".join(lines[1 if start else 0 :][-TAIL_LINES:])
