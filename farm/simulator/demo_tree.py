"""A small prepared operator tree, for trying the farm with its simulated compiler."""

import json
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from farm.errors import InputError
from farm.simulator.tree_files import (
    base_files,
    binary_json,
    entry,
    key_ini,
    operator_script,
    ops_info_section,
)
from farm.system.removal import remove_tree

MARKER = ".farm-demo"
# Each SOC has scripts of its own, as a shared script would hold the options of only one.
SCRIPT_SUFFIXES = {"ascend910b": "", "ascend950": "_apt"}
TBE = "build/tbe"
# Like the other pairs of folders: that of the originals, and that of their copies.
SHARED_FOLDERS = ("math/common/op_kernel", f"{TBE}/ascendc/common")


@dataclass(frozen=True)
class DemoOperator:
    type: str
    name: str
    category: str
    inputs: tuple[str, ...]
    dtypes: tuple[str, ...]
    seconds: float
    # An elementwise operator includes the shared header, whose tiling needs no tiling library.
    elementwise: bool = True
    deterministic: bool = False

    @property
    def source_folders(self) -> tuple[str, str]:
        return f"{self.category}/{self.name}/op_kernel", f"{TBE}/ascendc/{self.name}"

    def config_folders(self, soc: str) -> tuple[str, str]:
        return f"{self.category}/{self.name}/op_host/config/{soc}", f"{TBE}/config/{soc}/{self.name}"


OPERATORS = (
    DemoOperator("Add", "add", "math", ("x1", "x2"), ("float16", "float32", "int32", "int64"), 0.02),
    DemoOperator("Gelu", "gelu", "activation", ("x",), ("float16", "float32"), 0.04),
    DemoOperator("Relu", "relu", "activation", ("x",), ("float16", "float32"), 0.02),
    DemoOperator("MatMul", "mat_mul", "matmul", ("x1", "x2"), ("float16", "float32", "bfloat16"), 0.1, False),
    DemoOperator("ReduceSum", "reduce_sum", "math", ("x",), ("float16", "float32"), 0.05, False, True),
)

SHARED_HEADER = """\
// Shared by Add, Gelu and Relu.
#pragma once

struct ElementwiseTiling {
    uint32_t length;
};
REGISTER_TILING_DEFAULT(ElementwiseTiling);
"""


def write_demo_tree(folder: Path) -> None:
    """Writes what is missing of the tree, so edits to an earlier demo stay."""
    try:
        if folder.exists() and not is_demo(folder) and any(folder.iterdir()):
            raise InputError(f"{folder} is not empty, and is not an earlier demo. Name a new folder.")
        _write_missing(folder, _files())
    except OSError as error:
        raise InputError(
            f"Cannot write the demo in {folder}: {error.strerror}. Name another folder."
        ) from error


def is_demo(folder: Path) -> bool:
    return (folder / MARKER).exists()


def missing_demo_file(folder: Path) -> Path | None:
    return next((folder / name for name, _ in _generated_files() if not (folder / name).exists()), None)


def refresh_demo(folder: Path) -> None:
    """Does for the demo what preparing does for a real tree."""
    _write_missing(folder, _generated_files())
    for originals, copies in _copied_folders():
        remove_tree(folder / copies)
        if (folder / originals).is_dir():
            shutil.copytree(folder / originals, folder / copies, symlinks=True)


def _generated_files() -> Iterator[tuple[str, str]]:
    copies = tuple(f"{copies}/" for _, copies in _copied_folders())
    return (
        (name, text) for name, text in _files() if name.startswith("build/") and not name.startswith(copies)
    )


def _write_missing(folder: Path, files: Iterable[tuple[str, str]]) -> None:
    for name, text in files:
        if not (path := folder / name).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")


def _copied_folders() -> Iterator[tuple[str, str]]:
    yield SHARED_FOLDERS
    for operator in OPERATORS:
        yield operator.source_folders
        yield from map(operator.config_folders, SCRIPT_SUFFIXES)


def _files() -> Iterator[tuple[str, str]]:
    yield MARKER, "`farm demo` wrote this tree. Its kernels are for the simulated compiler only.\n"
    yield ".gitignore", "/build/\n"
    units = [{"name": operator.type, "compute_units": list(SCRIPT_SUFFIXES)} for operator in OPERATORS]
    rules = {
        "scripts/kernel/binary_config/all_ops_impl_mode.ini": "Gelu=high_performance,high_precision\n",
        "scripts/kernel/binary_config/ascendc_config.json": json.dumps(units, indent=2) + "\n",
    }
    yield from (base_files("math") | rules).items()
    for place in SHARED_FOLDERS:
        yield f"{place}/elementwise.h", SHARED_HEADER
    for soc, suffix in SCRIPT_SUFFIXES.items():
        sections = (ops_info_section(operator.type, operator.name + suffix) for operator in OPERATORS)
        yield f"{TBE}/config/aic-{soc}-ops-info.ini", "\n".join(sections)
    for operator in OPERATORS:
        yield from _operator_files(operator)


def _operator_files(operator: DemoOperator) -> Iterator[tuple[str, str]]:
    name = operator.name
    entries = [entry(f"{operator.type}_{dtype}", dtype, operator.inputs) for dtype in operator.dtypes]
    for place in operator.source_folders:
        yield f"{place}/{name}.cpp", _source(operator)
        yield f"{place}/{name}.h", _header(operator)
    for soc, suffix in SCRIPT_SUFFIXES.items():
        yield f"{TBE}/dynamic/{name}{suffix}.py", operator_script(name)
        for place in operator.config_folders(soc):
            yield f"{place}/{name}_binary.json", binary_json(operator.type, entries)
            yield f"{place}/{name}_simplified_key.ini", key_ini(operator.type)


def _source(operator: DemoOperator) -> str:
    addresses = (*operator.inputs, "y", "tiling")
    variant = "// simulate: deterministic\n" if operator.deterministic else ""
    return f"""\
// simulate: seconds={operator.seconds}
{variant}#include "kernel_operator.h"
#include "{operator.name}.h"

extern "C" __global__ __aicore__ void {operator.name}({", ".join(f"GM_ADDR {name}" for name in addresses)})
{{
    {operator.type}Kernel<DTYPE_Y>().Run({", ".join(addresses)});
}}
"""


def _header(operator: DemoOperator) -> str:
    shared = '#include "elementwise.h"\n' if operator.elementwise else ""
    return f"""\
#pragma once
{shared}
template <typename T> struct {operator.type}Kernel {{
    template <typename... Addresses> __aicore__ void Run(Addresses... addresses) {{}}
}};
"""
