"""Small operator trees and output roots for the tests of the CANN rules."""

import hashlib
import json
import os

from farm.cann.check.predict import PredictedSupportInfo
from farm.cann.names import INDEX_NAME, snake_case
from farm.cann.output.index import build_index
from farm.cann.output.lists import operator_list
from farm.cann.plan.plan import plan_builds
from farm.cann.tree import find_tree

SOC = "ascend910b"


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = content if isinstance(content, str | bytes) else json.dumps(content, indent=2)
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path


def append(path, text):
    return write(path, (path.read_text() if path.exists() else "") + text)


def tensor(name="x", dtype="float16", **fields):
    return {
        "name": name,
        "index": 0,
        "dtype": dtype,
        "format": "ND",
        "paramType": "required",
        "shape": [-2],
    } | fields


def entry(name, **fields):
    return {"bin_filename": name, "inputs": [tensor()], "outputs": [tensor("y")]} | fields


def write_kernel(folder, name, support, **fields):
    binary = f"object of {name}".encode()
    described = {"binFileName": name, "binFileSuffix": ".o", "coreType": "VectorCore"}
    described |= {"sha256": hashlib.sha256(binary).hexdigest(), "supportInfo": support}
    write(folder / f"{name}.o", binary)
    return write(folder / f"{name}.json", described | fields)


class SmallTree:
    def __init__(self, root, project="math"):
        self.root = root
        self.config = root / "build/tbe/config"
        self.output = root / f"build/binary/{SOC}/bin"
        self.modes_file = write(root / "scripts/kernel/binary_config/all_ops_impl_mode.ini", "")
        self.defaults_file = write(self.modes_file.with_name("ascendc_config.json"), [])
        self.library = write(root / f"build/libophost_{project}.so", "library")
        write(root / "build/CMakeCache.txt", f"CMAKE_PROJECT_NAME:STATIC={project}\n")

    def add(self, op_type, entries=None, soc=SOC, op_file=None, name=None, **top_level):
        """Declares an operator, and returns its binary JSON."""
        op_file = op_file or snake_case(op_type)
        name = name or op_file.removesuffix("_apt")
        section = f"[{op_type}]\ndynamicShapeSupport.flag=true\nopFile.value={op_file}\n"
        append(self.config / f"aic-{soc}-ops-info.ini", section)
        lines = {"dir_ex": name, "dir": name, "file": f"{name}.cpp"}
        script = "".join(f'ascendc_src_{key} = "{value}"\n' for key, value in lines.items())
        write(self.root / f"build/tbe/dynamic/{op_file}.py", script)
        os.utime(write(self.source(name), "// kernel\n"), (0, 0))
        entries = [entry(f"{op_type}_half")] if entries is None else entries
        document = {"op_type": op_type, "op_list": entries} | top_level
        return write(self.config / soc / name / f"{name}_binary.json", document)

    def source(self, name):
        return self.root / f"build/tbe/ascendc/{name}/{name}.cpp"

    def key_ini(self, name, text):
        return write(self.config / SOC / name / f"{name}_simplified_key.ini", text)

    def options(self, text, scope=SOC):
        return write(self.config / f"kernel-options-{scope}.ini", text)

    def plans(self, socs=(), ops=()):
        return plan_builds(find_tree(self.root), socs, ops)

    def operator(self):
        return self.plans()[0].operators[0]

    def build(self):
        """Leaves the output root that a build would."""
        for operator in self.plans()[0].operators:
            folder, names = self.output / SOC / operator.folder, [kernel.name for kernel in operator.kernels]
            for kernel in operator.kernels:
                support = PredictedSupportInfo(kernel).support_info() | {
                    "simplifiedKey": [f"{operator.type}/d=0,p=1/1,2"]
                }
                write_kernel(folder, kernel.name, support)
            files = {path.name: path.read_bytes() for path in folder.glob("*.json")}
            listing = operator_list(operator.type, SOC, operator.folder, names, files)
            write(self.output / f"config/{SOC}/{operator.list_name}.json", listing)
        write(self.output / "config" / SOC / INDEX_NAME, build_index(self.output, SOC).data)
        return self.output
