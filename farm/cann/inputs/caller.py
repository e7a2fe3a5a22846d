"""What the environment of a call adds to the inputs that its script names."""

import os
import platform
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from farm.cann.compiler.environment import INCLUDE_VARIABLES
from farm.cann.inputs.paths import path_within
from farm.errors import InputError

# Scripts name the toolkit's default place even where it is installed elsewhere. The rest is the C++ library.
HOST_FOLDERS = (
    *("/usr/local/Ascend", "/usr/include/c++", "/usr/lib/gcc"),
    f"/usr/include/{platform.machine()}-linux-gnu",
)
MAIN_SOURCE_VARIABLE = "BUILD_KERNEL_SRC"
# These name parts of the toolkit, for which a worker has its own values.
_TOOLKIT_VARIABLES = ("ASCEND_HOME_PATH", "ASCEND_OPP_PATH")
_VARIABLE = re.compile(rb"\$(?:[{(](\w+)[})]|(\w+))")
_LOOKED_UP = re.compile(rb"""\b(?:environ(?:\.get)?|getenv)\s*[(\[]\s*["'](\w+)""")
_PLAIN_VALUE = re.compile(r"[ \w@%+=:,./-]*")


def is_on_every_host(path: Path | str, toolkit_home: Path | None) -> bool:
    """Whether an absolute path is one of which each worker has its own."""
    return any(path_within(path, folder) for folder in filter(None, [*HOST_FOLDERS, toolkit_home]))


@dataclass(frozen=True)
class Caller:
    """`submit` has no caller, and uses the default."""

    cwd: Path = Path(os.devnull)
    variables: Mapping[str, str] = field(default_factory=dict)
    # What a worker on this host would give its compiles.
    worker_variables: Mapping[str, str] = field(default_factory=dict)

    def folders(self, name: str) -> list[Path]:
        """Those of a search path, each absolute. The compiler does not split ASCEND_OPP_PATH."""
        value = self.variables.get(name, "")
        entries = [value] if name == "ASCEND_OPP_PATH" else value.split(":")
        # In an include path, an empty entry means the current folder.
        keeps_empty = value and name in INCLUDE_VARIABLES
        return list(dict.fromkeys(self.cwd / entry for entry in entries if entry or keeps_empty))

    @property
    def main_source(self) -> Path | None:
        path = self.cwd / self.variables.get(MAIN_SOURCE_VARIABLE, "")
        return path if os.path.isfile(path) else None

    def expand(self, script: bytes, path: Path) -> bytes:
        """Fills in the variables in a script's options, as the script or the compiler's make would."""

        def value(found: re.Match[bytes]) -> bytes:
            name = (found[1] or found[2]).decode()
            line = script[script.rfind(b"\n", 0, found.start()) + 1 : found.start()]
            if name not in self.variables or name in _TOOLKIT_VARIABLES or line.lstrip().startswith(b"#"):
                return found[0]
            if not _PLAIN_VALUE.fullmatch(self.variables[name]):
                raise InputError(
                    f"{path} uses ${name}, whose value has a character that a shell would interpret. "
                    "Give it a plain value."
                )
            return os.fsencode(self.variables[name])

        known = (*_TOOLKIT_VARIABLES, MAIN_SOURCE_VARIABLE, "BISHENG_REAL_PATH")
        for name in map(bytes.decode, _LOOKED_UP.findall(script) if self.variables else ()):
            if name not in known and self.variables.get(name) != self.worker_variables.get(name):
                raise InputError(
                    f"{path} reads the variable {name}, which workers would not have. "
                    "Add it to the setting `pass_env`, and set it before farm wrap."
                )
        return _VARIABLE.sub(value, script) if self.variables else script
