"""Runs a program under bubblewrap, where it sees only some of the host's files and none of its processes."""

import os
import shutil
import signal
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

from farm.errors import FarmError

Access = Literal["hidden", "read", "write"]
PROGRAM = "bwrap"
SYSTEM_FOLDERS = ("/usr", "/etc", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
PROBE_SECONDS = 30
MAX_LINKS = 40
_BIND = {"read": "--ro-bind-try", "write": "--bind-try"}
# bubblewrap's own `--dev` costs twice as much, and each tiling key pays for it.
_FEW_DEVICES = (
    *(word for name in ("null", "zero", "urandom") for word in ("--dev-bind", *[f"/dev/{name}"] * 2)),
    *("--symlink", "urandom", "/dev/random", "--symlink", "/tmp", "/dev/shm"),
    *("--symlink", "/proc/self/fd", "/dev/fd", "--symlink", "fd/0", "/dev/stdin"),
    *("--symlink", "fd/1", "/dev/stdout", "--symlink", "fd/2", "/dev/stderr"),
)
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


class Mount(NamedTuple):
    """A folder of the host, at another path."""

    host: str
    inside: str
    access: Access


class View:
    """What a program may do with each of the host's paths. The rule of the nearest folder counts."""

    def __init__(self, rules: Iterable[tuple[str, Access]], rest: Access = "hidden") -> None:
        """Of two rules for one path, the later counts."""
        self.rest = rest
        links: dict[str, str] = {}
        given = {_followed(path, {} if access == "hidden" else links): access for path, access in rules}
        self._rules: dict[str, Access] = {}
        for path, access in sorted(given.items()):
            # Each mount takes time, so a rule that changes nothing is dropped.
            if path != "/" and access != self._nearest_rule(path):
                self._rules[path] = access
        # Those on the way to what is shown, each with its text.
        self._links = {path: text for path, text in links.items() if self._nearest_rule(path) == "hidden"}

    def access(self, path: str) -> Access:
        return self._nearest_rule(os.path.realpath(path))

    def flags(self) -> Iterator[str]:
        """For bubblewrap. What is to be hidden must exist, so they hold only for a while."""
        for path, access in self._rules.items():
            if access != "hidden":
                yield from (_BIND[access], path, path)
            elif os.path.isdir(path):
                yield from ("--tmpfs", path)
            elif os.path.exists(path):
                yield from ("--ro-bind", os.devnull, path)
        for path, text in self._links.items():
            yield from ("--symlink", text, path)

    def _nearest_rule(self, path: str) -> Access:
        while path not in self._rules and path != "/":
            path = os.path.dirname(path)
        return self.rest if path == "/" else self._rules[path]


def _followed(path: str, links: dict[str, str]) -> str:
    """As `realpath`, and it notes each link that it passes."""
    real, left, passed = "/", path.split("/")[::-1], 0
    while left:
        step = os.path.normpath(os.path.join(real, left.pop()))
        if os.path.islink(step) and (passed := passed + 1) <= MAX_LINKS:
            links[step] = text = os.readlink(step)
            left += text.split("/")[::-1]
            real = "/" if text.startswith("/") else real
        else:
            real = step
    return real


@dataclass(frozen=True)
class Namespaces:
    """One program's. If its view shows the rest of the host, it also keeps the network and devices."""

    bubblewrap: Sequence[str]
    view: View
    mounts: Sequence[Mount] = ()

    def adding(self, *mounts: Mount) -> "Namespaces":
        return replace(self, mounts=[*self.mounts, *mounts])

    def command(self, args: Sequence[str], cwd: str, variables: Mapping[str, str]) -> list[str]:
        """It passes its environment on, with these variables added. Other users can read their values."""
        settings = (word for name, value in variables.items() for word in ("--setenv", name, value))
        return [*self._start, *settings, "--chdir", cwd, "--", *args]

    @cached_property
    def _start(self) -> list[str]:
        own = [word for one in self.mounts for word in (_BIND[one.access], one.host, one.inside)]
        files = [*self.view.flags(), *own, "--proc", "/proc"]
        if self.view.rest != "hidden":
            return [*self.bubblewrap, "--unshare-pid", "--dev-bind", "/", "/", *files]
        alone = ["--unshare-pid", "--unshare-net", "--unshare-ipc", "--die-with-parent"]
        # Root keeps only the right to read other users' files, as a toolkit's may be.
        rights = [] if os.geteuid() else ["--cap-drop", "ALL", "--cap-add", "CAP_DAC_OVERRIDE"]
        return [
            *self.bubblewrap,
            *alone,
            *rights,
            "--tmpfs",
            "/tmp",
            *_FEW_DEVICES,
            *files,
            "--remount-ro",
            "/",
        ]


def find_bubblewrap() -> list[str]:
    """The start of a command that works on this host."""
    if not (program := shutil.which(PROGRAM) or shutil.which(PROGRAM, path=os.defpath)):
        raise NoNamespaces("bubblewrap is not installed", _INSTALL)
    system = View((folder, "read") for folder in SYSTEM_FOLDERS)
    # Root in a container may have to make a user namespace, as other users always do.
    for start in ([os.path.abspath(program)], [os.path.abspath(program), "--unshare-user"]):
        command = Namespaces(start, system).command(["/bin/sh", "-c", ":"], "/", {})
        try:
            done = subprocess.run(
                command, env={}, stdin=subprocess.DEVNULL, capture_output=True, timeout=PROBE_SECONDS
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise NoNamespaces(f"{program} does not run: {error}", _INSTALL) from error
        if not done.returncode:
            return start
    said = done.stderr.decode(errors="replace").strip().partition("\n")[0].rstrip(".")
    raise NoNamespaces(f"the host forbids namespaces ({said})", _ALLOW)


def status_within(status: int) -> int:
    """As a shell does, bubblewrap exits with 128 more than the signal that has ended its program."""
    return 128 - status if 128 < status < 128 + signal.SIGRTMIN else status


def own_error(status: int, log: str) -> str:
    """Why bubblewrap has not started its program, if it has not."""
    is_own = status == 1 and log.startswith(f"{PROGRAM}: ") and log.count("\n") == 1
    return log.removeprefix(f"{PROGRAM}: ").strip() if is_own else ""
