"""Writes a made-up project, and builds it with or without `farm wrap`."""

import json
import shutil
import sys
from pathlib import Path

from tests.harness import FARM
from tests.projects.build import write
from tests.toolkit import Toolkit, struct_line
from tests.trees import contents

FAMILIES = ("staged", "template", "flat")
# It sources the toolkit in a function, and puts a wrapper of its own before bisheng.
BUILD_SH = """\
set_env() {{ source ${{FARM_TOOLKIT_ENV:-{toolkit}/set_env.sh}}; export BISHENG_REAL_PATH=$(which bisheng); }}
set_env
mkdir -p wrappers
printf '#!/bin/bash\\nexec env %s "$@"\\n' $BISHENG_REAL_PATH > wrappers/bisheng
chmod +x wrappers/bisheng
export PATH=$PWD/wrappers:$PATH
{python} {build} {family} "$@"
"""


def project_toolkit(site, compilers=("asc_opc", "opc")):
    """Its bisheng is a real preprocessor, which judges the include options and variables of each layout."""
    return Toolkit(site.folder / "toolkit", compilers, preprocessor=["g++", "-E", "-P"])


class Project:
    """Each kernel has two tiling keys. Only `add` includes the header of the third party."""

    def __init__(self, site, toolkit, family, folder="project", operators=None, seconds=0):
        self.folder, self._site = site.folder / folder, site
        toolkit.control({"match": ".", "seconds": seconds})
        self.settings = {"operators": {}, "flags": "", "jobs": 2}
        build = Path(__file__).with_name("build.py")
        write(self.folder / "common/shared.h", "shared\n")
        write(self.folder / "third_party/include/third.h", "third\n")
        script = BUILD_SH.format(toolkit=toolkit.home, python=sys.executable, build=build, family=family)
        write(self.folder / "build.sh", script)
        for op, kernels in (operators or {"add": 2, "mul": 1}).items():
            self.add_operator(op, kernels)

    def add_operator(self, op, kernels):
        self.settings["operators"][op] = kernels
        includes = "".join(f'#include "{name}.h"\n' for name in ("shared", op, *["third"] * (op == "add")))
        write(self.folder / op / f"{op}.cpp", f"// simulate: keys=2\n{includes}KERNEL TILING_KEY_VAR\n")
        write(self.folder / op / f"{op}.h", f"{op}\n")
        self.append("tiling.txt", struct_line(op.title()))

    def append(self, file, line):
        with open(self.folder / file, "a") as opened:
            print(line, file=opened)

    def move(self, folder):
        (self._site.folder / folder).parent.mkdir(parents=True, exist_ok=True)
        self.folder = Path(shutil.move(self.folder, self._site.folder / folder))

    def save(self):
        write(self.folder / "project.json", json.dumps(self.settings))

    def start(self, *prefix, **env):
        self.save()
        return self._site.spawn([*prefix, "bash", "build.sh"], cwd=self.folder, **env)

    def wrap(self, *flags, code=0, **env):
        return self.start(FARM, "wrap", *flags, "--", **env).wait(code)

    @property
    def kernels(self):
        return contents(self.folder / "kernels")

    def own_kernels(self):
        """What it builds without farm."""
        self.start().wait()
        return self.kernels
