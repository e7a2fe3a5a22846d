"""A CANN installation, known by a fingerprint of all that a compile reads from it."""

import json
import os
import platform
import re
import shutil
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from farm.action import digest_of
from farm.cann.compiler.environment import FINGERPRINTED
from farm.cann.compiler.file_digests import FileDigests
from farm.cann.compiler.host_headers import host_headers
from farm.errors import FarmError

ARCH = platform.machine()
# Two programs with the same flags. Neither may be run for the other. CANN 8 has only the second.
COMPILERS = ("asc_opc", "opc")
# What they start. Ascend 310P has ccec where the others have bisheng.
PROGRAMS = ("bisheng", "ccec", "ld.lld", "llvm-objdump", "llvm-objcopy", "make", "which")
UNKNOWN_VERSION = "unknown"
SHORTEST_FINGERPRINT = 4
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
# Under a toolkit's home. Most have a second name, as `include` has in `<arch>-linux`.
HEADER_FOLDERS = tuple(
    f"{parent}{name}"
    for parent in (f"{ARCH}-linux/", "compiler/", "tools/", "")
    for name in ("asc", "ascendc", "tikcpp", "include", "pkg_inc")
)
PYTHON_FOLDERS = (
    "python/site-packages",
    "compiler/python/site-packages",
    "opp/built-in/op_impl/ai_core/tbe/impl/util",
)
# Each chip's sizes and cores, and what --sanitizer links in.
DATA_FOLDERS = (
    *(f"{parent}data/platform_config" for parent in (f"{ARCH}-linux/", "compiler/", "")),
    "tools/mssanitizer/lib64",
)
# The compiler's Python packages, which count wherever PYTHONPATH has them.
PYTHON_PACKAGES = ("asc_op_compile_base", "asc_opc_tool", "opc_tool", "tbe", "te")
# The components whose libraries read the tiling library's structs.
COMPONENTS = ("metadef", "opbase", "runtime")


@dataclass(frozen=True)
class Toolkit:
    # As in 9.1.0-8b37a73f083c9138+5d41402a. The last part is for the host's headers, if they count.
    id: str
    version: str
    arch: str
    home: Path
    # By name: those of COMPILERS that are on PATH and that the fingerprint covers.
    compilers: dict[str, Path]
    simulated: bool
    parts: dict[str, str]
    # The paths of bisheng and its like, by name.
    programs: dict[str, str]
    # With links resolved: `home`, and the one that holds asc_opc if that is another.
    real_homes: tuple[str, ...]
    # All of its own headers, and those of the host that an empty kernel reads.
    headers: list[str] = field(repr=False)
    host_headers: list[str] = field(repr=False)
    digests: FileDigests = field(repr=False, compare=False)

    @property
    def compiler(self) -> Path:
        return next(iter(self.compilers.values()))

    def changed(self, *, until: float | None = None) -> bool:
        """Whether a file of the fingerprint was touched, or has come or gone, since it was taken.

        The answer holds at least `until` that monotonic time, which by default is now.
        """
        return self.digests.changed(time.monotonic() if until is None else until)


def clang_among(programs: Mapping[str, str]) -> str | None:
    return programs.get("bisheng") or programs.get("ccec")


def is_simulated(toolkit_id: str) -> bool:
    return toolkit_id.startswith(f"{SIMULATOR_VERSION}-")


def named_by(wanted: str, toolkit_ids: Iterable[str]) -> list[str]:
    """A toolkit is named by its version, or by its id or fingerprint. Each may be cut short."""
    parts = {one: one.rpartition("-")[::2] for one in toolkit_ids}
    by_version = set(versions_named_by(wanted, (version for version, _ in parts.values())))

    def by_fingerprint(version: str, fingerprint: str) -> bool:
        return bool(start := fingerprint_in(wanted, version)) and fingerprint.startswith(start)

    return [
        one
        for one, (version, rest) in parts.items()
        if version in by_version or by_fingerprint(version, rest)
    ]


def fingerprint_in(wanted: str, version: str) -> str:
    """The start of a fingerprint that the name gives for that version, if it gives one."""
    start = wanted.removeprefix(f"{version}-")
    # Without the minimum, a version such as 8 could be taken for one.
    return start if re.match(rf"[0-9a-f]{{{SHORTEST_FINGERPRINT}}}", start) else ""


def versions_named_by(wanted: str, versions: Iterable[str]) -> list[str]:
    """9.1 names 9.1.0 and not 9.10. But 9.1.0 names 9.1.0.beta1 only if there is no 9.1.0."""
    plain = _as_in_an_id(wanted)
    longer = [one for one in versions if re.match(rf"{re.escape(plain)}(?:[._]|$)", one)]
    return [one for one in longer if one == plain] or longer


def toolkit_version(env: Mapping[str, str], memo: Path) -> str | None:
    """The version that `find_toolkit` would give, in far less time."""
    digests = FileDigests(memo)
    on_path = _compilers(digests, env)
    return _release_name(digests, env, *next(iter(on_path.items()))) if on_path else None


def toolkit_homes(env: Mapping[str, str]) -> tuple[str, ...]:
    """The `real_homes` of a toolkit that may be only half installed."""
    compilers = filter(None, (shutil.which(name, path=env.get("PATH")) for name in COMPILERS))
    return _distinct(list(filter(None, [env.get("ASCEND_HOME_PATH"), *map(_home_of, compilers)])))


def find_toolkit(
    env: Mapping[str, str], extra: Sequence[str], memo: Path, *, ignore_host_headers: bool = False
) -> Toolkit | None:
    """The toolkit that a compile with this environment would use."""
    digests = FileDigests(memo)
    if not (on_path := _compilers(digests, env)):
        return None
    main, compiler = next(iter(on_path.items()))
    own_home = _home_of(compiler)
    simulated = digests.has_file(f"{own_home}/{SIMULATOR_FILE}")
    programs, headers = _programs(digests, env.get("PATH", "").split(":")), []
    if simulated:
        home, version = own_home, SIMULATOR_VERSION
        parts = {"simulator": digests.digest(f"{home}/{SIMULATOR_FILE}")}
    else:
        home = os.path.abspath(env.get("ASCEND_HOME_PATH") or own_home)
        version = _release_name(digests, env, main, compiler)
        parts = {"arch": ARCH, "version": version, main: digests.digest(compiler)}
        parts |= {name: digests.digest(program) for name, program in programs.items()}
        parts |= _release(digests, home) | _operator_files(digests, env, home) | _variables(env, extra, home)
        parts |= _tools(digests, [compiler, *programs.values()]) | _components(digests, home)
        folders = _folders(env, [home, own_home], list(programs.values()))
        parts |= {kind: digest for kind in folders if (digest := digests.digest_folders(folders[kind]))}
        headers = digests.files_in(folders["headers"])
    name = f"{version}-{digest_of(json.dumps(parts, sort_keys=True).encode())[:16]}"
    homes, clang = _distinct([home, own_home]), clang_among(programs)
    hosts = host_headers(digests, clang, env, homes, name) if clang and not simulated else []
    if hosts and not ignore_host_headers:
        contents = sorted((os.path.basename(path), digests.digest(path)) for path in hosts)
        parts["host headers"] = digest_of(json.dumps(contents).encode())
        name += f"+{parts['host headers'][:8]}"
    covered = [one for one in on_path if one == main or parts.get(one) == digests.digest(on_path[one])]
    return Toolkit(
        id=name,
        version=version,
        arch=ARCH,
        home=Path(home),
        compilers={one: Path(on_path[one]) for one in covered},
        simulated=simulated,
        parts=parts,
        programs=programs,
        real_homes=homes,
        headers=headers,
        host_headers=hosts,
        digests=digests,
    )


def _compilers(digests: FileDigests, env: Mapping[str, str]) -> dict[str, str]:
    path = env.get("PATH", "").split(":")
    return {name: found for name in COMPILERS if (found := digests.which(name, path))}


def _release_name(digests: FileDigests, env: Mapping[str, str], main: str, compiler: str) -> str:
    # In CANN 8, only the last has the name of the release.
    files = VERSION_FILES if main == "asc_opc" else VERSION_FILES[::-1]
    homes = filter(None, (_home_of(compiler), env.get("ASCEND_HOME_PATH")))
    return next(
        filter(None, (_version(digests, os.path.abspath(one), files) for one in homes)), UNKNOWN_VERSION
    )


def _distinct(homes: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(os.path.realpath, homes)))


def _home_of(compiler: str) -> str:
    """The toolkit's folder. Its launcher lies in `bin`, `compiler/bin` or `<arch>-linux/bin`."""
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


def _version(digests: FileDigests, home: str, files: Sequence[str]) -> str:
    paths = [path for name in files for path in digests.glob(home, name)]
    return _as_in_an_id(next(filter(None, (_fields(path).get("version") for path in paths)), ""))


def _as_in_an_id(version: str) -> str:
    return re.sub(r"[^A-Za-z0-9.]+", "_", version).strip("_")[:40]


def _release(digests: FileDigests, home: str) -> dict[str, str]:
    parts = {}
    if digests.has_file(header := f"{home}/{VERSION_HEADER}"):
        parts[VERSION_HEADER] = digests.digest(header)
    return parts | _version_files(digests, home, VERSION_FILES)


def _components(digests: FileDigests, home: str) -> dict[str, str]:
    return _version_files(digests, home, [f"share/info/{name}/version.info" for name in COMPONENTS])


def _version_files(digests: FileDigests, home: str, names: Sequence[str]) -> dict[str, str]:
    return {
        name: " ".join(f"{key}={value}" for key, value in sorted(_fields(path).items()))
        for name in names
        for path in digests.glob(home, name)
    }


def _programs(digests: FileDigests, search_path: Sequence[str]) -> dict[str, str]:
    paths = {name: path for name in ("bisheng", "ccec") if (path := digests.which(name, search_path))}
    # A linker elsewhere on PATH is the host's, and would set apart hosts that have the same toolkit.
    if linker := digests.which("ld.lld", list(map(os.path.dirname, paths.values()))):
        paths["ld.lld"] = linker
    return paths


def _tools(digests: FileDigests, programs: Sequence[str]) -> dict[str, str]:
    """The digests of opc and the LLVM tools. Like the linker, they count only beside `programs`."""
    folders = [os.path.dirname(path) for program in programs for path in (program, os.path.realpath(program))]
    paths = {name: digests.which(name, folders) for name in ("opc", "llvm-objcopy", "llvm-objdump")}
    return {name: digests.digest(path) for name, path in paths.items() if path}


def _folders(
    env: Mapping[str, str], homes: Sequence[str], compilers: Sequence[str]
) -> dict[str, dict[str, str]]:
    """For each kind, the folders by name."""

    def under_homes(names: Sequence[str]) -> dict[str, str]:
        distinct = enumerate(_distinct(homes))
        return {f"{number}/{name}": f"{home}/{name}" for number, home in distinct for name in names}

    headers, packages = under_homes(HEADER_FOLDERS), under_homes(PYTHON_FOLDERS)
    for program in compilers:
        # Scripts find `tikcpp` from the compiler's place on PATH, and clang its headers from the real one.
        name, real = os.path.basename(program), Path(os.path.realpath(program))
        headers[f"{name}/tikcpp"] = f"{os.path.dirname(program)}/../../tikcpp"
        headers[f"{name}/clang"] = f"{real.parent.parent}/lib/clang"
    entries = [entry for entry in env.get("PYTHONPATH", "").split(":") if os.path.isabs(entry)]
    # Which of these the compiler's Python reads is not known, so all count.
    users = list(Path(base).glob("lib/python*/site-packages")) if (base := env.get("PYTHONUSERBASE")) else []
    for package in PYTHON_PACKAGES:
        # The launcher puts the toolkit's own first, which PYTHONPATH then cannot replace.
        if any(os.path.isdir(f"{folder}/{package}") for folder in packages.values()):
            continue
        if places := [e for e in entries if os.path.isdir(f"{e}/{package}")]:
            packages[package] = f"{places[0]}/{package}"
        else:
            packages |= {f"{folder.parent.name}/{package}": f"{folder}/{package}" for folder in users}
    return {"headers": headers, "python": packages, "data": under_homes(DATA_FOLDERS)}


def _operator_files(digests: FileDigests, env: Mapping[str, str], home: str) -> dict[str, str]:
    opp = env.get("ASCEND_OPP_PATH")
    # ops-nn points the variable into its build folder, whose files are a build's inputs instead.
    if not opp or Path(opp).parent.joinpath("CMakeCache.txt").exists():
        opp = f"{home}/opp"
    paths = [path for pattern in OPP_FILES for path in digests.glob(opp, pattern)]
    return {f"opp{path.removeprefix(opp)}": digests.digest(path) for path in paths}


def _variables(env: Mapping[str, str], extra: Sequence[str], home: str) -> dict[str, str]:
    """The digests of the variables that count. The parts are shown, and a value may be a secret."""
    values = {name: env[name] for name in (*FINGERPRINTED, *extra) if name in env}
    return {f"${name}": digest_of(os.fsencode(value.replace(home, "~"))) for name, value in values.items()}
