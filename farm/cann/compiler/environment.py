"""The environment that a compile gets from its host: a short list of variables, and nothing else."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from farm.errors import InputError
from farm.system.environment import users_environment

# These change what the compiler makes, so their values are part of a toolkit's fingerprint.
FINGERPRINTED = ("ASCENDC_COV",)
SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH")
ALLOWED = (*SEARCH_PATHS, "ASCEND_HOME_PATH", "ASCEND_OPP_PATH", "HI_PYTHON")
INCLUDE_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH", "C_INCLUDE_PATH")
# A compiler that works by hand may owe it to these. They can change its output, so only pass_env passes them.
OFTEN_NEEDED = (
    *INCLUDE_VARIABLES,
    "LIBRARY_PATH",
    "COMPILER_PATH",
    "GCC_EXEC_PREFIX",
    "LD_PRELOAD",
    "PYTHONHOME",
)
# These would swap a compile's inputs, or take its parallelism out of the worker's hands.
FORBIDDEN = {
    "ASCEND_CUSTOM_OPP_PATH",
    "ASCENDC_PAR_COMPILE_JOB",
    "BUILD_KERNEL_SRC",
    "MAKEFLAGS",
    "SKT_ENABLE",
    "TILINGKEY_PAR_COMPILE",
}
SCRIPT_SECONDS = 60
# Under `farm wrap`, this names the folder whose `bin` has the forwarder.
WRAP_MARK = "FARM_WRAP"
CALL_ENV = {
    # Without it, most failures print nothing, and neither does a tiling library that fails to load.
    "ASCEND_SLOG_PRINT_TO_STDOUT": "1",
    # Keeps the process id out of the names of generated sources, and so out of the object.
    "BIN_FILENAME_HASHED": "1",
}
# By itself, asc_opc would compile up to 64 tiling keys at once in its one slot.
SERIAL_KEYS_ENV = {"TILINGKEY_PARALLEL_JOB": "1"}
# With this in its place, it leaves the number to make's jobserver. Without it, opc 8 calls no make.
JOBSERVER_ENV = {"TILINGKEY_PAR_COMPILE": "1"}
# With ccache, bisheng is not started by its name.
CCACHE_VARIABLE = "ASCENDC_CCACHE_EXECUTABLE"
# An operator's script finds the toolkit's headers from this, or else from the place of bisheng on PATH.
REAL_BISHENG_VARIABLE = "BISHENG_REAL_PATH"


def toolkit_environment(script: Path | None) -> dict[str, str]:
    """The variables of this process, or as a toolkit's set_env.sh leaves them, less farm's own."""
    own = {name: value for name, value in users_environment().items() if not name.startswith("FARM_")}
    return _without_earlier_toolkit(_sourced(script, own), own.get("ASCEND_HOME_PATH")) if script else own


def compiler_environment(script: Path | None, extra: Sequence[str] = ()) -> dict[str, str]:
    """Those of the toolkit's environment that are allowed."""
    source = toolkit_environment(script)
    names = [name for name in (*ALLOWED, *FINGERPRINTED, *extra) if not name.startswith("FARM_")]
    env = {name: source[name] for name in names if name in source and name not in FORBIDDEN}
    env["PATH"] = _without_forwarder(_without_own_virtualenv(env.get("PATH", os.defpath)))
    # A step has its own HOME, in which Python would not find the packages of `pip install --user`.
    user_base = source.get("PYTHONUSERBASE") or os.path.expanduser("~/.local")
    if "PYTHONUSERBASE" not in extra and "PYTHONNOUSERSITE" not in source and os.path.isdir(user_base):
        env["PYTHONUSERBASE"] = user_base
    return env


def toolkit_home(script: Path | None) -> Path | None:
    home = compiler_environment(script).get("ASCEND_HOME_PATH")
    return Path(home) if home else None


def job_environment(env: Mapping[str, str], extra: Sequence[str]) -> dict[str, str]:
    """With the user's packages, a job's own `pip install --user` would reach every later step."""
    return {name: value for name, value in env.items() if name != "PYTHONUSERBASE" or name in extra}


def withheld_variables(script: Path | None, extra: Sequence[str]) -> list[str]:
    """Those that are often needed and are set here, but that a compile does not get."""
    with contextlib.suppress(InputError):
        source = toolkit_environment(script)
        return [name for name in OFTEN_NEEDED if source.get(name) and name not in extra]
    return []


def describe_withheld(names: Sequence[str], where: str, extra: Sequence[str]) -> tuple[str, str]:
    """The cause and its fix."""
    return (
        f"compiles do not get {', '.join(names)}, which {where} has set",
        "If the compiler needs that, give it the same value on all workers and submitters, and name it in "
        f"pass_env there: FARM_PASS_ENV={','.join([*extra, *names])}.",
    )


def _without_earlier_toolkit(env: dict[str, str], earlier_home: str | None) -> dict[str, str]:
    """A script only adds to the search paths, so what one toolkit lacks would be taken from another."""
    home = env.get("ASCEND_HOME_PATH")
    if not (home and earlier_home) or Path(home).resolve().is_relative_to(
        earlier := Path(earlier_home).resolve()
    ):
        return env
    for name in env.keys() & {*SEARCH_PATHS, "ASCEND_OPP_PATH"}:
        folders = env.pop(name).split(":")
        if kept := [one for one in folders if not (one and Path(one).resolve().is_relative_to(earlier))]:
            env[name] = ":".join(kept)
    return env


def _without_forwarder(path: str) -> str:
    wrap = os.environ.get(WRAP_MARK)
    return ":".join(folder for folder in path.split(":") if not wrap or folder != f"{wrap}/bin")


def _without_own_virtualenv(path: str) -> str:
    """The compiler runs the first python3 on PATH, which must be the one that has its packages."""
    if sys.prefix == sys.base_prefix:
        return path
    own = os.path.realpath(f"{sys.prefix}/bin")
    return ":".join(folder for folder in path.split(":") if os.path.realpath(folder) != own)


def _sourced(script: Path, env: dict[str, str]) -> dict[str, str]:
    fix = "Name the toolkit's set_env.sh, and check that `source` of it works in bash."
    if not script.is_file():
        raise InputError(f"The toolkit script {script} does not exist. {fix}")
    command = ["bash", "-c", 'script=$1; shift; source "$script" >&2 && /usr/bin/env -0', "bash"]
    try:
        done = subprocess.run(
            [*command, str(script.absolute())],
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=SCRIPT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InputError(f"Cannot run the toolkit script {script}: {error}. {fix}") from error
    if done.returncode or not done.stdout:
        said = done.stderr.decode(errors="replace").strip()[-500:]
        raise InputError(f"The toolkit script {script} exited with {done.returncode}. {fix}\n{said}".strip())
    return dict(os.fsdecode(item).partition("=")[::2] for item in done.stdout.split(b"\0") if item)
