"""Runs a program under bubblewrap, where it sees only some of the host's files and none of its processes."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

from farm.errors import FarmError
from farm.system.view import SYSTEM_FOLDERS, Mount, View

PROGRAM = "bwrap"
SETSID = "/usr/bin/setsid"
PROBE_SECONDS = 30
# bubblewrap's own `--dev` makes a second user namespace, after which nothing can join the others.
_FEW_DEVICES = (
    *(word for name in ("null", "zero", "urandom") for word in ("--dev-bind", *[f"/dev/{name}"] * 2)),
    *("--symlink", "urandom", "/dev/random", "--symlink", "/tmp", "/dev/shm"),
    *("--symlink", "/proc/self/fd", "/dev/fd", "--symlink", "fd/0", "/dev/stdin"),
    *("--symlink", "fd/1", "/dev/stdout", "--symlink", "fd/2", "/dev/stderr"),
)
# Those of a crash, a limit or a kill. Any other status above 128 is taken for the program's own.
_FATAL_SIGNALS = {
    signal.Signals[f"SIG{name}"]
    for name in ("ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "SEGV", "TERM", "XCPU", "XFSZ")
}
_INSTALL = "Install it with `apt-get install bubblewrap` or `dnf install bubblewrap`."
_ALLOW = (
    "Allow user namespaces: `sysctl user.max_user_namespaces=15000`, and on Ubuntu also "
    "`sysctl kernel.apparmor_restrict_unprivileged_userns=0`. Start a Docker container with "
    "`--security-opt seccomp=unconfined --security-opt apparmor=unconfined "
    "--security-opt systempaths=unconfined`."
)


class NoNamespaces(FarmError):
    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(f"{cause}. {fix}")
        self.cause, self.fix = cause, fix


class NamespaceCommands(NamedTuple):
    """The starts of two commands that work on this host."""

    create: Sequence[str]
    # Empty if the host lets no program join namespaces, as where bubblewrap is setuid.
    join: Sequence[str] = ()


class StartFailure(NamedTuple):
    of: Literal["program", "joining", "namespaces"]
    cause: str


@dataclass(frozen=True)
class Namespaces:
    """Those in which one program runs. If they show the whole host, it keeps the network and devices."""

    commands: NamespaceCommands
    view: View
    mounts: Sequence[Mount] = ()
    # The first process of those that it joins. With none, it gets new ones.
    target_pid: int = 0

    def adding(self, *mounts: Mount) -> "Namespaces":
        return replace(self, mounts=[*self.mounts, *mounts])

    def command(self, args: Sequence[str], cwd: str, variables: Mapping[str, str]) -> list[str]:
        """It passes its environment on, with these variables added. Other users can read their values."""
        if self.target_pid:
            nsenter, *rest = self.commands.join
            return [nsenter, f"--target={self.target_pid}", *rest, *map("=".join, variables.items()), *args]
        settings = (word for name, value in variables.items() for word in ("--setenv", name, value))
        start = [*self.start, *settings, "--chdir", cwd]
        if self.view.rest == "hidden":
            return [*start, "--die-with-parent", "--", *args]
        # What a job has started may finish after it. It leads a group, or `kill 0` would end bubblewrap.
        return [*start, "--", SETSID, "--", *args]

    def failure_to_start(self, status: int, log: str) -> StartFailure | None:
        """If the programs that isolate this one have failed, and so it has not run."""
        if status not in (1, 126, 127) or log.count("\n") != 1:
            return None
        if found := re.match(r"(?:bwrap: execvp|setsid: failed to execute) .*: (.*)", log):
            return StartFailure("program", found[1])
        if self.target_pid:
            return (
                StartFailure("joining", log.strip()) if log.startswith(("nsenter: ", "setpriv: ")) else None
            )
        is_own = log.startswith(f"{PROGRAM}: ")
        return StartFailure("namespaces", log.removeprefix(f"{PROGRAM}: ").strip()) if is_own else None

    def status_of_program(self, status: int) -> int:
        """As a shell does, bubblewrap exits with 128 more than the signal that has ended its program."""
        return 128 - status if status - 128 in _FATAL_SIGNALS and not self.target_pid else status

    @cached_property
    def start(self) -> list[str]:
        files = [*self.view.flags(self.mounts), "--proc", "/proc"]
        if self.view.rest != "hidden":
            return [*self.commands.create, "--unshare-pid", "--dev-bind", "/", "/", *files]
        alone = ["--unshare-pid", "--unshare-net", "--unshare-ipc", "--tmpfs", "/tmp", *_FEW_DEVICES]
        # Root keeps only the right to ignore file modes, since a toolkit may be another user's.
        rights = [] if os.geteuid() else ["--cap-drop", "ALL", "--cap-add", "CAP_DAC_OVERRIDE"]
        return [*self.commands.create, *alone, *rights, *files, "--remount-ro", "/"]


class SharedNamespaces:
    """Keeps one set open for many short programs in one folder. Joining costs less than making them."""

    def __init__(self, namespaces: Namespaces, cwd: str, starting: AbstractContextManager[object]) -> None:
        """`starting` is held while a process is started."""
        self._namespaces, self._cwd, self._starting = namespaces, cwd, starting
        self._holder: subprocess.Popen[bytes] | None = None
        self._joined, self._lock = namespaces, threading.Lock()

    def for_program(self, program: str) -> Namespaces:
        """Where they cannot be shared, the program gets its own, and so its own words for any failure."""
        # `env` would take such a program for a variable.
        if not self._namespaces.commands.join or "=" in program:
            return self._namespaces
        with self._lock:
            if not self._holder or self._holder.poll() is not None:
                self.close()
                self._open()
            return self._joined

    def close(self) -> None:
        """Kills all that is left in them."""
        if holder := self._holder:
            with holder, contextlib.suppress(ProcessLookupError):
                if self._joined.target_pid and holder.poll() is None:
                    os.kill(self._joined.target_pid, signal.SIGKILL)
        self._holder, self._joined = None, self._namespaces

    def _open(self) -> None:
        # The shell ends with its standard input, and so with this process, however that ends.
        waiting = ["--chdir", self._cwd, "--", "/bin/sh", "-c", "echo ready; read _"]
        read_end, write_end = os.pipe()
        with open(read_end, "rb") as said:
            with open(write_end, "wb") as info, self._starting:
                self._holder = subprocess.Popen(
                    [*self._namespaces.start, "--info-fd", str(write_end), *waiting],
                    env={},
                    stdin=subprocess.PIPE,
                    stdout=info,
                    stderr=subprocess.DEVNULL,
                    pass_fds=[write_end],
                    start_new_session=True,
                )
            text = b""
            while not text.endswith(b"ready\n") and (line := said.readline()):
                text += line
        if found := re.search(rb'(?s)"child-pid": *(\d+).*ready', text):
            self._joined = replace(self._namespaces, target_pid=int(found[1]))


def find_commands() -> NamespaceCommands:
    if not (program := shutil.which(PROGRAM) or shutil.which(PROGRAM, path=os.defpath)):
        raise NoNamespaces("bubblewrap is not installed", _INSTALL)
    system = View((folder, "read") for folder in SYSTEM_FOLDERS)
    # Root in a container may have to make a user namespace, as other users always do.
    for flags in ([], ["--unshare-user"]):
        commands = NamespaceCommands([os.path.abspath(program), *flags])
        if not (cause := _failure_in(Namespaces(commands, system))):
            joining = commands._replace(join=_join_command(has_own_users=bool(flags or os.geteuid())))
            shared = SharedNamespaces(Namespaces(joining, system), "/", contextlib.nullcontext())
            with contextlib.closing(shared):
                return commands if _failure_in(shared.for_program("")) else joining
    raise NoNamespaces(f"the host forbids namespaces ({cause})", _ALLOW)


def _join_command(*, has_own_users: bool) -> list[str]:
    users = ["--user", "--preserve-credentials"] if has_own_users else []
    rights = ["/usr/bin/setpriv", "--no-new-privs", "--inh-caps=-all", "--bounding-set=-all,+dac_override"]
    spaces = ["--mount", "--net", "--ipc", "--pid", "--root", "--wd", *users]
    return ["/usr/bin/nsenter", *spaces, *([] if os.geteuid() else rights), "/usr/bin/env"]


def _failure_in(namespaces: Namespaces) -> str:
    command, quiet = namespaces.command(["/bin/sh", "-c", ":"], "/", {}), subprocess.DEVNULL
    try:
        done = subprocess.run(command, env={}, stdin=quiet, capture_output=True, timeout=PROBE_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    said = done.stderr.decode(errors="replace").strip().partition("\n")[0].rstrip(".")
    return (said or f"{PROGRAM} exited {done.returncode}") if done.returncode else ""
