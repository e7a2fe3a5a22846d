"""Checks this host's toolkit, and the programs that a compile here would get."""

import shutil
import subprocess
from collections.abc import Iterator, Mapping

from farm.cann.compiler.toolkit import VERSION_FILES, Toolkit
from farm.doctor.findings import CheckResult, ok, problem, warning

# What asc_opc starts. Ascend 310P has ccec where the others have bisheng.
PROGRAMS = ("bisheng", "ccec", "ld.lld", "llvm-objdump", "llvm-objcopy", "make", "which")
PYTHON_SECONDS = 30
SOURCE_IT = "Source the toolkit's set_env.sh, or name it with --toolkit-env or FARM_TOOLKIT_ENV."


def check_toolkit(env: Mapping[str, str], toolkit: Toolkit | None) -> Iterator[CheckResult]:
    if toolkit is None:
        yield problem(
            "toolkit", f"asc_opc is not in {env['PATH']}, nor is opc, so this host cannot compile", SOURCE_IT
        )
        return
    compilers = " and ".join(map(str, toolkit.compilers.values()))
    yield ok("toolkit", f"{toolkit.id} in {toolkit.home}; it compiles with {compilers}")
    parts = [f"{name} = {value}" for name, value in sorted(toolkit.parts.items())]
    yield ok("toolkit.parts", "\n".join(["its fingerprint covers these", *parts]))
    if toolkit.simulated:
        return
    if toolkit.version == "unknown":
        text = f"no version in any of {', '.join(VERSION_FILES)}"
        yield warning("toolkit.version", text, "Point ASCEND_HOME_PATH at the folder that has them.")
    if "ASCEND_HOME_PATH" not in env:
        yield warning("toolkit.home", "ASCEND_HOME_PATH is unset, so --sanitizer does nothing", SOURCE_IT)
    yield _programs(env["PATH"])
    yield _python(env)


def _programs(path: str) -> CheckResult:
    found = {name: place for name in PROGRAMS if (place := shutil.which(name, path=path))}
    spare = "ccec" if "ccec" not in found else "bisheng"
    places = [f"{name} = {place}" for name, place in found.items()]
    if missing := [name for name in PROGRAMS if name not in found and name != spare]:
        text = "\n".join([f"a compile would not find {', '.join(missing)}", *places])
        return warning("toolkit.programs", text, "Install them, or add their folder to PATH in set_env.sh.")
    return ok("toolkit.programs", "\n".join(["a compile would get these", *places]))


def _python(env: Mapping[str, str]) -> CheckResult:
    check, name = "toolkit.python", env.get("HI_PYTHON") or "python3"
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
