"""Checks this host's toolkit, and the programs that a compile here would get."""

import os
import shutil
import subprocess
from collections.abc import Iterator, Mapping

from farm.cann.compiler.needed_folders import PYTHON_SECONDS, python_of
from farm.cann.compiler.toolkit import PROGRAMS, UNKNOWN_VERSION, VERSION_FILES, Toolkit, clang_among
from farm.doctor.findings import CheckResult, ok, problem, warning
from farm.errors import FarmError
from farm.settings import Settings
from farm.system.text import counted
from farm.toolkits import listed_scripts, toolkit_of
from workers.execute.isolation import Isolation
from workers.probes import defect_of

SOURCE_IT = "Source the toolkit's set_env.sh, or name it with --toolkit-env or FARM_TOOLKIT_ENV."


def check_toolkit(env: Mapping[str, str], toolkit: Toolkit | None) -> Iterator[CheckResult]:
    if toolkit is None:
        yield problem(
            "toolkit", f"asc_opc is not in {env['PATH']}, nor is opc, so this host cannot compile", SOURCE_IT
        )
        return
    compilers = " and ".join(map(str, toolkit.compilers.values()))
    yield ok("toolkit", f"{toolkit.id} for {toolkit.arch} in {toolkit.home}; it compiles with {compilers}")
    parts = [f"{name} = {value}" for name, value in sorted(toolkit.parts.items())]
    yield ok("toolkit.parts", "\n".join(["its fingerprint covers these", *parts]))
    if toolkit.simulated:
        return
    if toolkit.host_headers:
        folders = sorted({os.path.dirname(path) for path in toolkit.host_headers})
        text = f"an empty kernel reads {counted(len(toolkit.host_headers), 'header')} of this host, in"
        yield ok("toolkit.host-headers", "\n".join([text, *folders]))
    elif program := clang_among(toolkit.programs):
        text = f"`{program} -M` has listed no header of this host, so the id does not cover them"
        fix = "Give all workers the same g++ and libc packages, and build with --no-cache after they change."
        yield warning("toolkit.host-headers", text, fix)
    if toolkit.version == UNKNOWN_VERSION:
        text = f"no version in any of {', '.join(VERSION_FILES)}"
        yield warning("toolkit.version", text, "Point ASCEND_HOME_PATH at the folder that has them.")
    if "ASCEND_HOME_PATH" not in env:
        yield warning("toolkit.home", "ASCEND_HOME_PATH is unset, so --sanitizer does nothing", SOURCE_IT)
    yield _programs(env["PATH"])
    yield _python(env)


def check_listed_toolkits(settings: Settings) -> Iterator[CheckResult]:
    scripts, isolation = listed_scripts(settings), Isolation(settings)
    if not scripts:
        patterns = ", ".join(map(str, settings.toolkits))
        yield warning("toolkits", f"nothing matches {patterns}", "Name each toolkit's set_env.sh.")
    for script in scripts:
        try:
            installation = isolation.installation(*toolkit_of(settings, script))
            toolkit, defect = installation.toolkit, defect_of(installation)
        except FarmError as error:
            toolkit, defect = None, str(error)
        if toolkit and not defect:
            yield ok("toolkits", f"{toolkit.id} for {toolkit.arch}, from {script}")
        else:
            yield warning("toolkits", f"{script} is not served: {defect}", "Install that toolkit again.")


def _programs(path: str) -> CheckResult:
    found = {name: place for name in PROGRAMS if (place := shutil.which(name, path=path))}
    spare = "ccec" if "ccec" not in found else "bisheng"
    places = [f"{name} = {place}" for name, place in found.items()]
    if missing := [name for name in PROGRAMS if name not in found and name != spare]:
        text = "\n".join([f"a compile would not find {', '.join(missing)}", *places])
        return warning("toolkit.programs", text, "Install them, or add their folder to PATH in set_env.sh.")
    return ok("toolkit.programs", "\n".join(["a compile would get these", *places]))


def _python(env: Mapping[str, str]) -> CheckResult:
    check, name = "toolkit.python", python_of(env)
    fix = "Put the Python that has the toolkit's packages first on PATH, or name it in HI_PYTHON."
    program = shutil.which(name, path=env["PATH"])
    if program is None:
        return warning(check, f"a compile would not find {name}", fix)
    command = [program, "-c", "import sys; print(sys.executable + ', version', sys.version.split()[0])"]
    try:
        answer = subprocess.run(
            command, env=env, capture_output=True, text=True, errors="replace", timeout=PYTHON_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return warning(check, f"{program} does not run: {error}", fix)
    if answer.returncode:
        return warning(check, f"{program} exited {answer.returncode}: {answer.stderr.strip()[-500:]}", fix)
    return ok(check, f"a compile would get {answer.stdout.strip()}")
