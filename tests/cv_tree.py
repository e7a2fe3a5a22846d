"""A made-up prepared tree in the layout of ops-cv, with a toolkit of its own and a checker for its builds."""

import itertools
import os
import subprocess
import tempfile
from pathlib import Path

from farm.cann.inputs.tiling_library import CUSTOM_LIBRARY
from farm.cann.names import snake_case
from farm.cann.socs import chip_name
from farm.simulator.tree_files import binary_json, entry, key_ini
from tests.toolkit import Toolkit, struct_line
from tests.trees import contents
from tests.unit.cann_trees import SmallTree, append, write, write_index, write_list

KERNEL_COUNTS = {
    "GridSample": 3,
    "GridSampler2D": 2,
    "GridUnnormal": 2,
    "Col2im": 3,
    "DIoUGrad": 2,
    "Iou3D": 1,
    "IouV2": 12,
    "ResizeLinear": 3,
    "ResizeLinearGrad": 3,
    "ROIAlignGrad": 1,
}
USE_THE_LIBRARY = ("GridSample", "ResizeLinear", "ResizeLinearGrad")
DETERMINISTIC = "GridUnnormal"
WITH_ONE_KEY = "Iou3D"
KERNEL_DTYPES = ("float16", "bfloat16", "float32", "int8", "int32", "uint8", "int64", "int16", "uint16")
KERNEL_DTYPES += ("uint32", "uint64", "bool")


class CvTree(Toolkit):
    """With `tiling_keys`, each kernel has four keys, but that of Iou3D has one.

    Further operators, of twelve kernels at most, bring the number of kernels up to `kernels`.
    """

    soc = "ascend950"

    def __init__(self, folder, tiling_keys=False, kernels=0, project="cv"):
        super().__init__(folder / "toolkit", whole_library=not tiling_keys)
        self.tree = folder / "tree"
        self.root = self.tree / "build/binary" / self.soc / "bin"
        self._files, self._entries = SmallTree(self.tree, project), {}
        self.library = self._files.library
        write(self.tree / "build/tbe/ascendc/common/shared.h", "// Shared by all\n")
        (link := self.tree / "build" / CUSTOM_LIBRARY).parent.mkdir(parents=True)
        link.symlink_to(self.library)
        further = range(kernels - sum(KERNEL_COUNTS.values()), 0, -12)
        counts = KERNEL_COUNTS | {f"Further{left}": min(left, 12) for left in further}
        # Real names end in a hash. Its last digit lets a fault choose one kernel in sixteen.
        digits = itertools.cycle("0123456789abcdef")
        for op, count in counts.items():
            entries = [entry(f"{op}_{dtype}_{next(digits)}", dtype) for dtype in KERNEL_DTYPES[:count]]
            self._add(op, entries, tiling_keys * (1 if op == WITH_ONE_KEY else 4))

    def _add(self, op, entries, keys):
        name, self._entries[op] = snake_case(op), entries
        write(self._files.add(op, entries, self.soc).with_name(f"{name}_simplified_key.ini"), key_ini(op))
        lines = [f"// simulate: keys={keys}", '#include "shared.h"', f'#include "{name}.h"']
        lines += ["// simulate: deterministic"] * (op == DETERMINISTIC)
        lines += ["REGISTER_TILING_DEFAULT(Data);"] * (op not in USE_THE_LIBRARY)
        write(self.source_of(op), "\n".join([*lines, ""]))
        write(self.source_of(op).with_suffix(".h"), f"// {op}\n")
        append(self.library, f"{struct_line(op)}\n")

    def add_for(self, soc, op):
        """An operator of one kernel, for another SOC. `check` does not know it."""
        self._files.add(op, [entry(f"{op}_0", KERNEL_DTYPES[0])], soc)

    def source_of(self, op):
        return self._files.source(snake_case(op))

    def relink(self, text="relinked"):
        """Changes the tiling library. With tiling keys, only a `struct_line` changes any kernel."""
        append(self.library, f"{text}\n")

    def write_commands(self):
        """Writes the lists of commands that upstream's scripts leave, with one kernel in each command."""
        compiles, listings = [], []
        for op, entries in self._entries.items():
            name = snake_case(op)
            for number, one in enumerate(entries):
                shard = self._files.config / self.soc / name / f"{name}_binary_high_performance.json_{number}"
                compiles.append(self._command(op, [one], shard, self.root))
                places = f"{self.root}/{self.soc}/{name}/ {self.root}/config/{self.soc}/{name}.json"
                listings.append(f"python3 gen_output_json.py {shard} {places}")
        for file, lines in {"opc_cmd.sh": compiles, "out_cmd.sh": listings}.items():
            write(self.root / "opc_cmd" / file, "\n".join([*lines, ""]))

    def _command(self, op, entries, shard, root):
        """Writes the shard, and returns the command that compiles it."""
        name = snake_case(op)
        write(shard, binary_json(op, [one | {"bin_filename": _kernel_name(one)} for one in entries]))
        return (
            f"asc_opc {self.tree}/build/tbe/dynamic/{name}.py --main_func={name} --input_param={shard} "
            f"--soc_version={chip_name(self.soc)} --output={root}/{self.soc}/{name}/ "
            "--impl_mode=high_performance,optional --simplified_key_mode=0 --op_mode=dynamic"
        )

    def check(self, *flags):
        """Fails unless the output root has the bytes that the tree's commands give now, without farm.

        `--output` names another root. `--ops` limits the check to those operators' kernels and lists.
        """
        given = dict(zip(flags[::2], flags[1::2], strict=True))
        ops = given["--ops"].split(",") if "--ops" in given else list(self._entries)
        found = contents(given.get("--output", self.root))
        with tempfile.TemporaryDirectory() as folder:
            expected = self._build_without_farm(ops, Path(folder), with_index="--ops" not in given)
        folders = [f"{self.soc}/{snake_case(op)}/" for op in ops]
        checked = tuple(folders if "--ops" in given else [f"{self.soc}/", "config/"])
        names = expected.keys() | {name for name in found if name.startswith(checked)}
        wrong = sorted(name for name in names if found.get(name) != expected.get(name))
        assert not wrong, f"wrong, stale, missing or left over: {wrong}"

    def _build_without_farm(self, ops, folder, with_index):
        root = folder / "root"
        commands = [self._command(op, self._entries[op], folder / f"{op}.json", root) for op in ops]
        env = {"PATH": f"{self.home}/bin:{os.defpath}", "ASCEND_CUSTOM_OPP_PATH": f"{self.tree}/build"}
        command = ["sh", "-ec", "\n".join(commands)]
        subprocess.run(
            command, cwd=folder, env=env | {"UNWATCHED": "1"}, check=True, stdout=subprocess.DEVNULL
        )
        for op in ops:
            kernels = list(map(_kernel_name, self._entries[op]))
            write_list(root, self.soc, op, snake_case(op), kernels, snake_case(op))
        if with_index:
            write_index(root, self.soc)
        return contents(root)


def _kernel_name(entry):
    return f"{entry['bin_filename']}_high_performance"
