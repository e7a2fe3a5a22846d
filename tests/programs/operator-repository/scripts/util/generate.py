"""Writes what a real repository's generators do. A definition has a line of `OP_ADD(Type)` and its dtypes."""

import json
import re
import shutil
import sys
from pathlib import Path

# Each checkout has a copy of the simulator's module beside this script.
from tree_files import binary_json, entry, operator_script, ops_info_section

ROOT = Path(__file__).parents[2]
CHIPS = {"ascend910b": "Ascend910B1", "ascend950": "Ascend950PR_9599"}
BUILD = Path(sys.argv[1])
TBE = BUILD / "tbe"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def definition(name):
    return re.search(r"OP_ADD\((\w+)\)(.*)", (BUILD / "autogen" / name).read_text()).expand(r"\1\2").split()


def scripts(soc, *names):
    defined = {name: definition(name) for name in names}
    info = "".join(
        f"{ops_info_section(op_type, name)}dtypes={dtypes}\n" for name, (op_type, *dtypes) in defined.items()
    )
    for any_soc in CHIPS:
        write(TBE / f"config/aic-{any_soc}-ops-info.ini", info)
    configs = json.loads((ROOT / "scripts/kernel/binary_config/ascendc_config.json").read_text())
    for name, (op_type, *dtypes) in defined.items():
        options = [
            config["options"]
            for config in configs
            if config["name"] == op_type and soc in config["compute_units"]
        ]
        write(TBE / f"dynamic/{name}.py", f'{operator_script(name)}    options = "{" ".join(options)}"\n')
        kernels = [entry(f"{op_type}_{dtype}", dtype) for dtype in dtypes]
        if not (generated := BUILD / f"binary/{soc}/gen/{name}/{name}_binary.json").exists():
            write(generated, binary_json(op_type, kernels))
    write(TBE / soc / ".gen_timestamp", "")


def commands(soc, oom):
    root = BUILD / f"binary/{soc}/bin"
    (root / "opc_cmd").mkdir(parents=True, exist_ok=True)
    for generated in sorted(BUILD.glob(f"binary/{soc}/gen/*")):
        name, own = generated.name, ROOT / f"math/{generated.name}/op_host/config/{soc}"
        source = own if (own / f"{name}_binary.json").exists() else generated
        shutil.copytree(source, TBE / f"config/{soc}/{name}", dirs_exist_ok=True)
        write(TBE / f"config/{soc}/{name}/{name}_binary_high_performance.json_0", "a shard")
        (root / f"config/{soc}/{name}.json").unlink(missing_ok=True)
        with open(root / "opc_cmd/opc_cmd.sh", "a") as file:
            print(
                f"asc_opc {TBE}/dynamic/{name}.py --main_func={name} --soc_version={CHIPS[soc]}",
                f"--output={root}/{soc}/{name}/ --impl_mode=high_performance,optional",
                "--simplified_key_mode=0 --op_mode=dynamic",
                "--op_debug_config=oom" if oom == "TRUE" else "",
                file=file,
            )


{"scripts": scripts, "commands": commands}[sys.argv[2]](*sys.argv[3:])
