"""A CANN installation, known by a fingerprint of all that a compile reads from it."""

import json
import os
import platform
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from farm.action import digest_of
from farm.cann.environment import FINGERPRINTED
from farm.cann.survey import Stamp, Survey, stamp
from farm.errors import FarmError

ARCH = platform.machine()
SIMULATOR_FILE = "farm-simulator.py"
SIMULATOR_VERSION = "simulated"
# In order of authority: components install separately, and the compiler's own release counts most.
VERSION_FILES = (
    "compiler/version.info",
    "share/info/asc-devkit/version.info",
    f"{ARCH}-linux/ascend_toolkit_install.info",
)
VERSION_HEADER = "include/version/asc_devkit_version.h"
OPP_FILES = (
    "vendors/config.ini",
    "vendors/*/op_impl/ai_core/tbe/config/*/aic-*-ops-info.json",
    "vendors/*/op_impl/ai_core/tbe/op_tiling/liboptiling.so",
    "built-in/op_impl/ai_core/tbe/config/*/aic-*-ops-info.json",
    "built-in/op_impl/ai_core/tbe/op_tiling/*.so",
    f"built-in/op_impl/ai_core/tbe/op_tiling/lib/linux/{ARCH}/*.so",
    f"built-in/op_impl/ai_core/tbe/op_host/lib/linux/{ARCH}/*.so",
    f"op_impl/built-in/ai_core/tbe/op_tiling/lib/linux/{ARCH}/*.so",
)


@dataclass(frozen=True)
class Toolkit:
    id: str
    version: str
    arch: str
    home: Path
    compiler: Path
    simulated: bool
    parts: dict[str, str]
    stamps: dict[str, Stamp] = field(default_factory=dict, repr=False, compare=False)

    def changed(self) -> bool:
        """Whether a file of the fingerprint was touched, or has come or gone, since it was taken."""
        return any(stamp(path) != known for path, known in self.stamps.items())


def is_simulated(toolkit_id: str) -> bool:
    return toolkit_id.startswith(f"{SIMULATOR_VERSION}-")


def find_toolkit(env: Mapping[str, str], extra: Sequence[str], memo: Path) -> Toolkit | None:
    """The toolkit that a compile with this environment would use."""
    survey = Survey(memo)
    compiler = survey.which("asc_opc", env.get("PATH", ""))
    if compiler is None:
        return None
    own_home = _home_of(compiler)
    simulated = survey.has_file(f"{own_home}/{SIMULATOR_FILE}")
    if simulated:
        home, version = own_home, SIMULATOR_VERSION
        parts = {"simulator": survey.digest(f"{home}/{SIMULATOR_FILE}")}
    else:
        home = os.path.abspath(env.get("ASCEND_HOME_PATH") or own_home)
        version = _version(survey, own_home) or _version(survey, home) or "unknown"
        parts = {"arch": ARCH, "version": version, "asc_opc": survey.digest(compiler)}
        parts |= _programs(survey, env) | _release(survey, home) | _operator_files(survey, env, home)
        parts |= _variables(env, extra, home)
    fingerprint = digest_of(json.dumps(parts, sort_keys=True).encode())[:16]
    return Toolkit(
        f"{version}-{fingerprint}", version, ARCH, Path(home), Path(compiler), simulated, parts, survey.stamps
    )


def _home_of(compiler: str) -> str:
    """The launcher lies in `bin`, `compiler/bin` or `<arch>-linux/bin`."""
    above = Path(os.path.realpath(compiler)).parent.parent
    return str(above.parent if above.name in ("compiler", f"{ARCH}-linux") else above)


def _fields(path: str) -> dict[str, str]:
    """A version file's `key=value` lines, less those that tell where and by whom it was installed."""
    try:
        lines = Path(path).read_text("utf-8-sig", errors="replace").splitlines()
    except OSError as error:
        raise FarmError(f"Cannot read {path}: {error.strerror}. Let this user read the toolkit.") from error
    pairs = ((key.strip().lower(), value.strip()) for key, _, value in (x.partition("=") for x in lines))
    return {key: value for key, value in pairs if key and not re.search("path|user", key)}


def _version(survey: Survey, home: str) -> str:
    paths = [path for name in VERSION_FILES for path in survey.glob(home, name)]
    version = next(filter(None, (_fields(path).get("version") for path in paths)), "")
    return re.sub(r"[^A-Za-z0-9.]+", "_", version).strip("_")[:40]


def _release(survey: Survey, home: str) -> dict[str, str]:
    parts = {}
    if survey.has_file(header := f"{home}/{VERSION_HEADER}"):
        parts[VERSION_HEADER] = survey.digest(header)
    for name in VERSION_FILES:
        for path in survey.glob(home, name):
            parts[name] = " ".join(f"{key}={value}" for key, value in sorted(_fields(path).items()))
    return parts


def _programs(survey: Survey, env: Mapping[str, str]) -> dict[str, str]:
    paths = {name: path for name in ("bisheng", "ccec") if (path := survey.which(name, env["PATH"]))}
    # A linker elsewhere on PATH is the host's, and would set apart hosts that have the same toolkit.
    if linker := survey.which("ld.lld", ":".join(map(os.path.dirname, paths.values()))):
        paths["ld.lld"] = linker
    return {name: survey.digest(path) for name, path in paths.items()}


def _operator_files(survey: Survey, env: Mapping[str, str], home: str) -> dict[str, str]:
    opp = env.get("ASCEND_OPP_PATH")
    # ops-nn points the variable into its build folder, whose files are a build's inputs instead.
    if not opp or Path(opp).parent.joinpath("CMakeCache.txt").exists():
        opp = f"{home}/opp"
    paths = [path for pattern in OPP_FILES for path in survey.glob(opp, pattern)]
    return {f"opp{path.removeprefix(opp)}": survey.digest(path) for path in paths}


def _variables(env: Mapping[str, str], extra: Sequence[str], home: str) -> dict[str, str]:
    """Digests, because the parts are shown and a value may be a secret."""
    values = {name: env[name] for name in (*FINGERPRINTED, *extra) if name in env}
    return {f"${name}": digest_of(os.fsencode(value.replace(home, "~"))) for name, value in values.items()}
