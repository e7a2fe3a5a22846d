"""Small operator trees and output roots for the tests of the CANN rules."""

import json
import os

from farm.cann.check.predict import PredictedSupportInfo
from farm.cann.names import INDEX_NAME, snake_case
from farm.cann.output.index import build_index
from farm.cann.output.lists import operator_list
from farm.cann.plan.plan import plan_builds
from farm.cann.tree import find_tree
from farm.simulator import compiler
from farm.simulator.tree_files import base_files, binary_json, entry, operator_script, ops_info_section

SOC = "ascend910b"


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = content if isinstance(content, str | bytes) else json.dumps(content, indent=2)
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path


def append(path, text):
    return write(path, (path.read_bytes() if path.exists() else b"") + text.encode())


def write_kernel(folder, name, support, **fields):
    compiler.write_kernel(str(folder), name, f"object of {name}".encode(), {"supportInfo": support, **fields})


def write_list(root, soc, op_type, folder, kernels, list_name):
    files = {path.name: path.read_bytes() for path in (root / soc / folder).glob("*.json")}
    write(root / f"config/{soc}/{list_name}.json", operator_list(op_type, soc, folder, kernels, files))


def write_index(root, soc):
    write(root / "config" / soc / INDEX_NAME, build_index(root, soc).data)


class SmallTree:
    def __init__(self, root, project="math"):
        self.root = root
        self.config = root / "build/tbe/config"
        self.output = root / f"build/binary/{SOC}/bin"
        self.modes_file = root / "scripts/kernel/binary_config/all_ops_impl_mode.ini"
        self.defaults_file = self.modes_file.with_name("ascendc_config.json")
        self.library = root / f"build/libophost_{project}.so"
        for name, text in base_files(project).items():
            write(root / name, text)

    def add(self, op_type, entries=None, soc=SOC, op_file=None, name=None, **top_level):
        """Declares an operator, and returns its binary JSON."""
        op_file = op_file or snake_case(op_type)
        name = name or op_file.removesuffix("_apt")
        append(self.config / f"aic-{soc}-ops-info.ini", ops_info_section(op_type, op_file))
        write(self.root / f"build/tbe/dynamic/{op_file}.py", operator_script(name))
        os.utime(write(self.source(name), "// kernel\n"), (0, 0))
        entries = [entry(f"{op_type}_half")] if entries is None else entries
        document = binary_json(op_type, entries, **top_level)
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
            write_list(self.output, SOC, operator.type, operator.folder, names, operator.list_name)
        write_index(self.output, SOC)
        return self.output
