"""A made-up asc_opc and opc. It runs the operator's script, and an object is its preprocessed source.

A source says `// keys: 1 2` and `// seconds: 3`. A tiling library has a line for each operator.
"""

import getopt
import hashlib
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import time
from pathlib import Path

NAME, TOOLKIT = Path(__file__).name, Path(__file__).parents[1]
LIBRARY = "op_impl/ai_core/tbe/op_tiling/liboptiling.so"
FLAGS = "main_func input_param soc_version output impl_mode simplified_key_mode op_mode tiling_key"


def struct_of(op_type, script):
    vendors = filter(None, os.environ.get("ASCEND_CUSTOM_OPP_PATH", "").split(":"))
    for library in (Path(folder, LIBRARY) for folder in (script.parent / "../customize", *vendors)):
        if library.exists():
            if found := re.search(rf"(?m)^{op_type} (.*)", library.read_text()):
                return found[1]
            print(
                "[ERROR] An OSError occurred: invalid ELF header" + ", when load tiling so" * (NAME != "opc")
            )
    return "none"


def compile_keys(commands, stem):
    if NAME == "opc" and os.environ.get("TILINGKEY_PAR_COMPILE") != "1":
        for command in commands.values():
            subprocess.run(command)
        return
    rules = "".join(f"{stem}_{key}:\n\t{' '.join(command)}\n" for key, command in commands.items())
    Path(f"{stem}.mk").write_text(f"ALL: {' '.join(f'{stem}_{key}' for key in commands)} \n\n{rules}")
    os.system(f"make -f {stem}.mk > /dev/null")


def main():
    pairs, _ = getopt.getopt(sys.argv[2:], "", [f"{flag}=" for flag in FLAGS.split()])
    flags, script = {flag[2:]: value for flag, value in pairs}, Path(sys.argv[1])
    document = json.loads(Path(flags["input_param"]).read_text())
    (entry,) = document["op_list"]
    name = entry["bin_filename"]
    with open(TOOLKIT / "kernels.log", "a") as log:
        print(name, file=log)
    print(f"{NAME} compiles {name}", flush=True)
    source, options = runpy.run_path(str(script))[flags["main_func"]]()
    said = dict(re.findall(r"// (\w+): (.*)", Path(source).read_text()))
    time.sleep(float(said.get("seconds", 0)))
    keys = [key for key in said["keys"].split() if key in flags.get("tiling_key", key).split(",")]
    if not keys:
        print("None of the given tiling keys are in the supported list.")
        return 1

    (folder := Path(f"kernel_meta_{name}").absolute()).mkdir()
    stem = folder / name
    Path(f"{stem}.cpp").write_text(f'#include "{source}"\n{struct_of(document["op_type"], script)}\n')
    start = [shutil.which("bisheng"), "-c", f"{stem}.cpp", f"-DTYPE={entry['inputs'][0]['dtype']}", *options]
    compile_keys({key: [*start, f"-DKEY={key}", "-o", f"{stem}_{key}.o"] for key in keys}, stem)
    objects = [Path(f"{stem}_{key}.o") for key in keys]
    binary = all(map(os.path.exists, objects)) and NAME.encode() + b"".join(map(Path.read_bytes, objects))
    shutil.rmtree(folder)
    if not binary:
        return 4
    support = {"implMode": flags["impl_mode"]}
    described = {"binFileName": name, "sha256": hashlib.sha256(binary).hexdigest(), "supportInfo": support}
    Path(flags["output"]).mkdir(parents=True, exist_ok=True)
    Path(flags["output"], f"{name}.o").write_bytes(binary)
    Path(flags["output"], f"{name}.json").write_text(json.dumps(described))
    return 0


if __name__ == "__main__":
    sys.exit(main())
