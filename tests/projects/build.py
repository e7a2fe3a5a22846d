"""The build of a made-up project: `build.py FAMILY [SOC]`, in its folder. The kernels end up in `kernels/`.

`project.json` has the number of each operator's kernels, the flags to add to each call, and make's `-j`.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from farm.cann.socs import CHIPS
from farm.simulator.tree_files import binary_json, entry

ROOT = Path.cwd()
LIBRARY = "op_impl/ai_core/tbe/op_tiling/liboptiling.so"
SOC = sys.argv[2] if __name__ == "__main__" and sys.argv[2:] else "ascend910b"
STORE = f"op_impl/ai_core/tbe/config/{SOC}/aic-{SOC}-ops-info.json"
DTYPES = ("float16", "float32", "int8", "int32")
SCRIPT = """\
import os
PYF_PATH = os.path.dirname(os.path.realpath(__file__))

def {op}():
    options = ["-I" + os.path.join(PYF_PATH, "..", "ascendc", "common"), *{options!r}]
    ascendc_src_dir_ex = "{op}"
    ascendc_src_dir = "{op}"
    ascendc_src_file = "{op}.cpp"
    given = os.environ.get("BUILD_KERNEL_SRC", "")
    places = [PYF_PATH + "/op_kernel/{op}.cpp", given, PYF_PATH + "/{op}.cpp"]
    return next(filter(os.path.exists, places)), list(map(os.path.expandvars, options))
"""
LAUNCHER = """\
#!/bin/bash
case $1 in --kernel-src=*) export BUILD_KERNEL_SRC=${{1#*=}}; shift;; esac
said=$({compiler} $1   --main_func={op} --input_param={param} --soc_version={chip} --output=$2 {flags})
status=$?
echo "$said"
[ $status = 1 ] && [[ $said = *"None of the given tiling keys"* ]] && exit 0
[ -f $2/{kernel}.o ] || {{ echo "{kernel} is missing, with status $status"; exit 1; }}
"""


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


class Build:
    def __init__(self):
        self.settings = json.loads((ROOT / "project.json").read_text())
        self.operators = self.settings["operators"]

    def launchers(self, op, folder, compiler, mode="high_performance,optional"):
        for number, dtype in enumerate(DTYPES[: self.operators[op]]):
            kernel = f"{op.title()}_{dtype}"
            param = write(folder / f"{kernel}_param.json", binary_json(op.title(), [entry(kernel, dtype)]))
            flags = f'--impl_mode="{mode}" --simplified_key_mode=0 --op_mode=dynamic {self.settings["flags"]}'
            text = LAUNCHER.format(
                compiler=compiler, op=op, param=param, flags=flags, kernel=kernel, chip=CHIPS[SOC]
            )
            yield write(folder / f"{op.title()}-{op}-{number}.sh", text)

    def vendor(self, folder, library):
        """One library and one store cover all operators."""
        if (ROOT / "tiling.txt").exists():
            write(library, (ROOT / "tiling.txt").read_text())
            (folder / LIBRARY).parent.mkdir(parents=True)
            (folder / LIBRARY).symlink_to(os.path.relpath(library, (folder / LIBRARY).parent))
            write(folder / STORE, json.dumps(self.operators))
            os.environ["ASCEND_CUSTOM_OPP_PATH"] = str(folder)

    def make(self, folder, rules):
        """Each rule is a name, what it needs, and a command."""
        text = "".join(f"{name}: {needs}\n\t+{command}\n" for name, needs, command in rules)
        write(folder / "Makefile", f"all: {' '.join(name for name, _, _ in rules)}\n{text}")
        subprocess.run(["make", "-s", "-j", str(self.settings["jobs"])], cwd=folder, check=True)

    def staged(self):
        """Each operator's sources are copied just before its first kernel."""
        build = ROOT / "csrc/build"
        shutil.rmtree(build, ignore_errors=True)
        gen, src, out = (build / "binary" / SOC / name for name in ("gen", "src", "bin"))
        self.vendor(build / "custom", build / "libcust_opmaster_rt2.0.so")
        write(build / "libcust_opapi.so", f"still being linked by {os.getpid()}")
        os.environ["LD_LIBRARY_PATH"], os.environ["TILINGKEY_PAR_COMPILE"] = str(build), "1"
        os.environ["CPATH"] = f"{ROOT}/third_party/include"
        shutil.copytree(ROOT / "common", src / "ascendc/common")
        rules = []
        for op in self.operators:
            script = write(build / f"impl/dynamic/{op}.py", SCRIPT.format(op=op, options=[]))
            called = src / op / f"{op.title()}.py"
            rules.append(
                (op, "", f"mkdir -p {src / op}; cp {script} {called}; cp -r {ROOT}/{op} {src / op}/op_kernel")
            )
            rules += [
                (sh.stem, op, f"bash {sh} {called} {out / op}") for sh in self.launchers(op, gen, "opc")
            ]
        self.make(gen, rules)
        return out

    def template(self):
        """In a temporary folder, as under pip. The sources stay where they are."""
        out = ROOT / "build_out/binary"
        shutil.rmtree(out, ignore_errors=True)
        os.environ["THIRD_PARTY"], os.environ["TILINGKEY_PAR_COMPILE"] = f"{ROOT}/third_party", "1"
        for op in self.operators:
            with tempfile.TemporaryDirectory() as temporary:
                work = Path(temporary, f"{op.title()}_ascend910b")
                self.vendor(work / "customize", ROOT / "build_out/libcust_opmaster_rt2.0.so")
                options = [f"-I{ROOT}/common", "-I${THIRD_PARTY}/include"]
                script = write(work / f"dynamic/{op.title()}.py", SCRIPT.format(op=op, options=options))
                arguments = f"--kernel-src={ROOT}/{op}/{op}.cpp {script} {out / op}"
                launchers = self.launchers(op, work / "bin_param", "asc_opc")
                self.make(work, [(sh.stem, "", f"bash {sh} {arguments}") for sh in launchers])
        return out

    def flat(self):
        """All sources and scripts lie side by side, and ninja runs the launchers."""
        shutil.rmtree(ROOT / "build", ignore_errors=True)
        work, vendor = ROOT / "build/temp.linux/kernels/binary/ascend910b", ROOT / "build/lib.linux/vendor"
        self.vendor(vendor, vendor / "lib/libcust_opmaster_rt2.0.so")
        for folder in ("common", "third_party/include", *self.operators):
            shutil.copytree(ROOT / folder, work / "src", dirs_exist_ok=True)
        edges = ["rule run\n  command = $line\n"]
        for op in self.operators:
            script = write(work / f"src/{op.title()}.py", SCRIPT.format(op=op, options=[]))
            for sh in self.launchers(op, work / "gen", "opc", mode=""):
                edges.append(f"build {sh.stem}: run\n  line = bash {sh} {script} {vendor}/kernel/{op}\n")
        write(work / "build.ninja", "".join(edges))
        ninja = Path(sys.executable).with_name("ninja")
        subprocess.run([ninja, "-j", str(self.settings["jobs"])], cwd=work, check=True)
        return vendor / "kernel"


if __name__ == "__main__":
    shutil.rmtree(ROOT / "kernels", ignore_errors=True)
    try:
        made = getattr(Build(), sys.argv[1])()
    except subprocess.CalledProcessError:
        sys.exit(2)
    # As the projects' own scripts do, which needs writable files.
    for path in made.glob("*/*.json"):
        assert path.stat().st_mode & 0o200
        path.write_text(json.dumps(json.loads(path.read_text()) | {"filePath": path.name}))
    shutil.copytree(made, ROOT / "kernels")
