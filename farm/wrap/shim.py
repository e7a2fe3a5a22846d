"""The private folder that puts the forwarder first on a command's PATH, and keeps it there."""

import os
import shlex
import sys
from pathlib import Path

from farm.cann.compiler.environment import WRAP_MARK
from farm.system.files import remove_tree, short_temporary_folder

# A script that sources CANN's set_env.sh puts the real compiler back in front. Bash reads this at the
# start of each script, and runs the trap after each `source` outside a function.
_BASH_ENV = """\
if [ -r {former} ]; then . {former}; fi
_farm_wrap_first() {{ case ${{PATH-}} in {bin}:*) ;; *) PATH={bin}:${{PATH-}} ;; esac; }}
_farm_wrap_first
trap _farm_wrap_first RETURN
"""


class Shim:
    def __init__(self) -> None:
        self.folder = short_temporary_folder("farm-wrap-")
        self.socket = self.folder / "socket"
        programs, startup = self.folder / "bin", self.folder / "bash_env"
        former = os.environ.get("BASH_ENV", "")
        forwarder = [sys.executable, "-IS", str(Path(__file__).with_name("forwarder.py"))]
        programs.mkdir()
        launch = shlex.join([*forwarder, str(self.folder), former])
        (programs / "asc_opc").write_bytes(os.fsencode(f'#!/bin/sh\nexec {launch} "$@"\n'))
        (programs / "asc_opc").chmod(0o700)
        # Bash expands BASH_ENV as if it stood in double quotes.
        expanded = '"' + former.replace('"', '\\"') + '"'
        startup.write_bytes(os.fsencode(_BASH_ENV.format(former=expanded, bin=programs)))
        path = f"{programs}:{os.environ.get('PATH', os.defpath)}"
        self.env = {**os.environ, "PATH": path, "BASH_ENV": str(startup), WRAP_MARK: str(self.folder)}

    def close(self) -> None:
        remove_tree(self.folder)
