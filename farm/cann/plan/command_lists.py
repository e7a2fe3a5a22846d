"""Upstream's command lists: plans a build from them, or writes a plan out as them. No line is ever run."""

import json
import shlex
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from farm.cann.compiler.debug_flags import with_flags
from farm.cann.names import checked_list_name, checked_name, name_clashes
from farm.cann.parsing import read_text
from farm.cann.plan.binary_json import check_kernel_count, read_binary_json
from farm.cann.plan.invocation import Invocation, NotUnderstood, parse_invocation
from farm.cann.plan.plan import Kernel, Operator, Plan, shared_script_warnings, split
from farm.cann.tree import Tree, find_tree
from farm.errors import InputError

COMPILE_COMMANDS = "opc_cmd.sh"
LIST_COMMANDS = "out_cmd.sh"


@dataclass(frozen=True)
class _ListedCompile:
    """A compile, and the list that its kernels go into."""

    line: int
    call: Invocation
    list_path: Path


def plan_from_commands(folder: Path, profile: str | None) -> list[tuple[Plan, Path]]:
    """A plan and its output root for each SOC that the lists build."""
    path, read_at = _find_compile_commands(folder), time.time()
    by_soc: dict[Path, dict[str, list[_ListedCompile]]] = {}
    for step in _read_compiles(path):
        by_soc.setdefault(step.call.output.parent, {}).setdefault(step.call.output.name, []).append(step)
    if not by_soc:
        raise InputError(f"{path} compiles no kernel. Generate the command lists again.")
    builds = [
        (_plan(path, list(folders.values()), profile, read_at), soc.parent) for soc, folders in by_soc.items()
    ]
    builds[0][0].warnings.extend(shared_script_warnings([plan for plan, _ in builds]))
    return builds


def listed_args(path: Path) -> Iterator[list[str]]:
    """For each call of asc_opc in an opc_cmd.sh, the words after its name."""
    for _, line in _lines(path):
        with suppress(NotUnderstood):
            yield _compiler_args(line)


def _find_compile_commands(folder: Path) -> Path:
    for path in (folder / COMPILE_COMMANDS, folder / "opc_cmd" / COMPILE_COMMANDS):
        if path.is_file():
            return path
    raise InputError(f"{folder} has no {COMPILE_COMMANDS}. Upstream's is in build/binary/<soc>/bin/opc_cmd.")


def _read_compiles(path: Path) -> Iterator[_ListedCompile]:
    partner = path.with_name(LIST_COMMANDS)
    compiles, listings = _lines(path), _lines(partner)
    if len(compiles) != len(listings):
        raise InputError(
            f"{path} has {len(compiles)} commands and {partner} has {len(listings)}, but they must pair up. "
            "Generate both again."
        )
    for (number, line), (partner_number, partner_line) in zip(compiles, listings, strict=True):
        with _blaming(path, number):
            call = parse_invocation(_compiler_args(line), path.parent)
        with _blaming(partner, partner_number):
            list_path = _list_path(partner_line, call, path.parent)
        if call.kernels:
            yield _ListedCompile(number, call, list_path)


def _lines(path: Path) -> list[tuple[int, str]]:
    numbered = enumerate(map(str.strip, read_text(path).split("\n")), start=1)
    return [(number, line) for number, line in numbered if line and not line.startswith("#")]


def _words(line: str) -> list[str]:
    if "\0" in line:
        raise NotUnderstood("The line is not text.")
    try:
        return shlex.split(line)
    except ValueError as error:
        raise NotUnderstood(f"{error}.") from None


def _compiler_args(line: str) -> list[str]:
    program, *args = _words(line)
    if Path(program).name != "asc_opc":
        raise NotUnderstood(f"Each line must be one call of asc_opc, not of {program!r}.")
    return args


def _list_path(line: str, call: Invocation, cwd: Path) -> Path:
    words = _words(line)
    if len(words) < 4 or not words[-4].endswith(".py"):
        raise InputError("Each line must be `python3 gen_output_json.py <shard> <folder> <list>`.")
    shard, output, list_path = ((cwd / word).resolve() for word in words[-3:])
    if (shard, output) != (call.input_json, call.output):
        raise InputError(f"Its shard and folder are not those of its partner in {COMPILE_COMMANDS}.")
    if list_path != output.parent.parent / "config" / output.parent.name / f"{list_path.stem}.json":
        raise InputError("The folder must be <root>/<soc>/<folder>, and the list <root>/config/<soc>/*.json.")
    checked_name(output.parent.name, "The SOC")
    checked_name(output.name, "The folder")
    checked_list_name(list_path.stem, "The list")
    return list_path


@contextmanager
def _blaming(path: Path, line: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}:{line}: {error}") from None


def _plan(path: Path, folders: list[list[_ListedCompile]], profile: str | None, read_at: float) -> Plan:
    first = folders[0][0]
    with _blaming(path, first.line):
        tree = find_tree(first.call.script.parent, profile)
    lists: dict[Path, _ListedCompile] = {}
    for steps in folders:
        for step in steps:
            with _blaming(path, step.line):
                _check_fits(step, tree, steps[0], lists.setdefault(step.list_path, step))
    operators = [_operator(path, tree, steps) for steps in folders]
    warnings = [warning for operator in operators for warning in _dropped_keys(operator)]
    return Plan(tree, operators[0].soc, operators, warnings, complete=False, read_at=read_at)


def _check_fits(
    step: _ListedCompile, tree: Tree, same_folder: _ListedCompile, same_list: _ListedCompile
) -> None:
    if not step.call.script.is_relative_to(tree.root):
        raise InputError(f"{step.call.script} is outside {tree.root}. Build one tree at a time.")
    if (step.call.script, step.list_path) != (same_folder.call.script, same_folder.list_path):
        raise InputError(f"Line {same_folder.line} fills the same folder, with another script or list.")
    if step.call.output != same_list.call.output:
        raise InputError(f"Line {same_list.line} fills the same list, from another folder.")


def _operator(path: Path, tree: Tree, steps: list[_ListedCompile]) -> Operator:
    call = steps[0].call
    name, soc = tree.profile.operator_name(call.script.stem), call.output.parent.name
    config = tree.tbe / "config" / soc / name
    binary_json, key_ini = config / f"{name}_binary.json", config / f"{name}_simplified_key.ini"
    return Operator(
        type=call.op_type,
        name=name,
        folder=call.output.name,
        list_name=steps[0].list_path.stem,
        soc=soc,
        script=call.script,
        binary_json=binary_json if binary_json.is_file() else call.input_json,
        key_ini=key_ini if key_ini.is_file() else None,
        kernels=_kernels(path, steps),
    )


def _kernels(path: Path, steps: list[_ListedCompile]) -> tuple[Kernel, ...]:
    kernels: dict[str, Kernel] = {}
    places = []
    for step in steps:
        # Upstream repeats an `_all` shard for each mode. Only a repeat that differs is a clash.
        for kernel in step.call.kernels:
            if kernels.get(kernel.name) != kernel:
                kernels[kernel.name] = kernel
                places.append((kernel.name, f"a kernel of line {step.line}"))
    if clash := next(name_clashes(places), None):
        raise InputError(f"{path}: {clash}")
    check_kernel_count(len(kernels), f"{path}, for {steps[0].call.op_type},")
    return tuple(kernels.values())


def _dropped_keys(operator: Operator) -> Iterator[str]:
    # The shards are what is built, so an unusable binary JSON is no obstacle.
    with suppress(InputError):
        written = read_binary_json(operator.binary_json).top_level
        if dropped := written.keys() - json.loads(operator.kernels[0].document).keys():
            yield (
                f"The shards of {operator.type} lack {', '.join(sorted(dropped))}, which "
                f"{operator.binary_json} sets. A build without --commands keeps that, and may differ."
            )


def emit_commands(
    plan: Plan, output_root: Path, folder: Path, threads: int | None, extra_flags: Mapping[str, str]
) -> None:
    folder, output_root = folder.absolute(), output_root.absolute()
    compiles, listings = [], []
    for operator in plan.operators:
        output = f"{output_root / plan.soc / operator.folder}/"
        list_path = output_root / "config" / plan.soc / f"{operator.list_name}.json"
        for name, kernels in _named_shards(operator, threads):
            shard = folder / operator.folder / name
            _write_list_file(shard, _shard_text(kernels))
            flags = with_flags(kernels[0].flags, extra_flags)
            compiles.append(_compile_line(operator.script, shard, output, flags))
            listings.append(["python3", "gen_output_json.py", str(shard), output, str(list_path)])
    for name, commands in ((COMPILE_COMMANDS, compiles), (LIST_COMMANDS, listings)):
        _write_list_file(folder / name, "".join(f"{shlex.join(command)}\n" for command in commands))


def _named_shards(operator: Operator, threads: int | None) -> Iterator[tuple[str, list[Kernel]]]:
    for mode, shards in groupby(split(operator.kernels, threads), key=lambda shard: shard[0].mode):
        for number, shard in enumerate(shards):
            yield f"{operator.name}_binary_{mode}.json_{number}", shard


def _shard_text(kernels: Sequence[Kernel]) -> str:
    documents = [json.loads(kernel.document) for kernel in kernels]
    entries = [document["op_list"][0] for document in documents]
    return json.dumps(documents[0] | {"op_list": entries}, indent=2)


def _compile_line(script: Path, shard: Path, output: str, flags: Mapping[str, str]) -> list[str]:
    leading = {
        "main_func": flags["main_func"],
        "input_param": str(shard),
        "soc_version": flags["soc_version"],
        "output": output,
    }
    return ["asc_opc", str(script), *(f"--{flag}={value}" for flag, value in {**leading, **flags}.items())]


def _write_list_file(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Choose another folder.") from None
