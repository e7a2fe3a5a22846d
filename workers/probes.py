"""Runs the commands that show whether a label or a toolkit works on this host."""

import subprocess
from collections.abc import Mapping, Sequence

from farm.cann.compiler.toolkit import UNKNOWN_VERSION
from farm.settings import Settings
from farm.system.process import Launch
from farm.system.temporary import temporary_folder
from workers.execute.installation import Installation

PROBE_EVERY_SECONDS = 300
PROBE_TIMEOUT = 30
MAX_CAUSE_LENGTH = 200


def defect_of(installation: Installation, *, needs_version: bool = True) -> str:
    """Why its toolkit cannot be served, as when an installer was stopped half way. Else empty."""
    if not (toolkit := installation.toolkit):
        return "it puts neither asc_opc nor opc on PATH"
    if needs_version and toolkit.version == UNKNOWN_VERSION:
        return "it has no file that gives its version"
    with temporary_folder() as folder:
        cwd = "/tmp" if installation.for_compiles else str(folder)
        env = {**installation.env, "HOME": cwd, "TMPDIR": cwd}
        launch = Launch(
            [str(toolkit.compiler), "--help"], env, cwd, namespaces=installation.for_compiles
        ).as_started()
        cause = failure_of(launch.args, launch.env, launch.cwd)
    return cause and f"`{toolkit.compiler} --help` fails: {cause}"


def failed_probes(settings: Settings, env: Mapping[str, str]) -> dict[str, str]:
    """The cause of each failure, by label."""
    return {label: cause for label, command in settings.probes.items() if (cause := failure_of(command, env))}


def failure_of(command: Sequence[str], env: Mapping[str, str], cwd: str | None = None) -> str:
    """Empty if it succeeds."""
    try:
        done = subprocess.run(
            command,
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=PROBE_TIMEOUT,
        )
    except OSError as error:
        return f"it cannot be run: {error.strerror}"
    except subprocess.TimeoutExpired:
        return f"it did not end within {PROBE_TIMEOUT} s"
    last_line = done.stdout.decode(errors="replace").strip().rpartition("\n")[2][-MAX_CAUSE_LENGTH:]
    return f"it exited {done.returncode}: {last_line}".removesuffix(": ") if done.returncode else ""
