"""The private folder that puts the forwarder first on a command's PATH, and keeps it there."""

import os
import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from farm.cann.compiler.environment import WRAP_MARK
from farm.cann.compiler.toolkit import COMPILERS
from farm.system.removal import remove_tree
from farm.system.temporary import new_folder

# A script that sources CANN's set_env.sh puts the real compiler back in front. Bash reads this at the
# start of each script, and runs the trap after each `source` outside a function. After one within a
# function, only a function of the compiler's name still comes first.
_BASH_ENV = """\
if [ -r {former} ]; then . {former}; fi
_farm_wrap_first() {{ case ${{PATH-}} in {bin}:*) ;; *) PATH={bin}:${{PATH-}} ;; esac; }}
_farm_wrap_first
trap _farm_wrap_first RETURN
"""


class Shim:
    def __init__(self, env: Mapping[str, str]) -> None:
        """`env` is what the command would get without farm."""
        self.folder = new_folder("farm-wrap-", for_socket=True, for_programs=True)
        self.socket = self.folder / "socket"
        programs, startup = self.folder / "bin", self.folder / "bash_env"
        former = env.get("BASH_ENV", "")
        forwarder = [sys.executable, "-IS", str(Path(__file__).with_name("forwarder.py"))]
        programs.mkdir()
        # A project may choose asc_opc because it finds one.
        path = env.get("PATH", os.defpath)
        has_only_opc = shutil.which("opc", path=path) and not shutil.which("asc_opc", path=path)
        names = ["opc"] if has_only_opc else COMPILERS
        for name in names:
            launch = shlex.join([*forwarder, str(self.folder), former, name])
            (programs / name).write_bytes(os.fsencode(f'#!/bin/sh\nexec {launch} "$@"\n'))
            (programs / name).chmod(0o700)
        functions = "".join(f'{name}() {{ {programs}/{name} "$@"; }}\n' for name in names)
        # Bash expands BASH_ENV as if it stood in double quotes.
        expanded = '"' + former.replace('"', '\\"') + '"'
        startup.write_bytes(os.fsencode(_BASH_ENV.format(former=expanded, bin=programs) + functions))
        self.env = {
            **env,
            "PATH": f"{programs}:{path}",
            "BASH_ENV": str(startup),
            WRAP_MARK: str(self.folder),
        }

    def close(self) -> None:
        remove_tree(self.folder)
