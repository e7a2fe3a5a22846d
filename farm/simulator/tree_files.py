"""The text of each kind of file in a made-up prepared operator tree. It needs only the standard library."""

import json
from collections.abc import Iterable, Mapping, Sequence


def base_files(project: str) -> dict[str, str]:
    """What a tree has before its first operator, by path."""
    return {
        "build/CMakeCache.txt": f"CMAKE_PROJECT_NAME:STATIC={project}\n",
        f"build/libophost_{project}.so": "A placeholder for the tiling library.\n",
        "scripts/kernel/binary_config/all_ops_impl_mode.ini": "",
        "scripts/kernel/binary_config/ascendc_config.json": "[]\n",
    }


def ops_info_section(op_type: str, op_file: str) -> str:
    return f"[{op_type}]\ndynamicShapeSupport.flag=true\nopFile.value={op_file}\n"


def operator_script(name: str) -> str:
    return f'''\
"""Tells the simulated compiler where the operator's source is."""


def {name}(*tensors, kernel_name="{name}", impl_mode=""):
    ascendc_src_dir_ex = "{name}"
    ascendc_src_dir = "{name}"
    ascendc_src_file = "{name}.cpp"
'''


def key_ini(op_type: str) -> str:
    return f"[{op_type}]\ndefault=0\n"


def binary_json(op_type: str, entries: Iterable[Mapping[str, object]], **top_level: object) -> str:
    return json.dumps({"op_type": op_type, "op_list": list(entries), **top_level}, indent=2) + "\n"


def entry(
    name: str, dtype: str = "float16", input_names: Sequence[str] = ("x",), **fields: object
) -> dict[str, object]:
    """One kernel of a binary JSON."""
    inputs = [tensor(input_name, dtype, index=index) for index, input_name in enumerate(input_names)]
    return {"bin_filename": name, "inputs": inputs, "outputs": [tensor("y", dtype)], **fields}


def tensor(name: str = "x", dtype: str = "float16", **fields: object) -> dict[str, object]:
    usual = {"format": "ND", "paramType": "required", "shape": [-2]}
    return {"name": name, "index": 0, "dtype": dtype, **usual, **fields}
