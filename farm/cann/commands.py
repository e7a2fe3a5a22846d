"""Writes a plan out as upstream's shard files and command lists."""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path

from farm.cann.compiler.debug_flags import with_flags
from farm.cann.plan.plan import Kernel, Operator, Plan
from farm.cann.shards import split
from farm.errors import InputError

COMPILE_COMMANDS = "opc_cmd.sh"
LIST_COMMANDS = "out_cmd.sh"


def emit_commands(
    plan: Plan, output_root: Path, folder: Path, threads: int | None, extra_flags: Mapping[str, str]
) -> None:
    folder, output_root = folder.absolute(), output_root.absolute()
    compiles, listings = [], []
    for operator in plan.operators:
        output = f"{output_root / plan.soc / operator.folder}/"
        listing = output_root / "config" / plan.soc / f"{operator.list_name}.json"
        for name, kernels in _named_shards(operator, threads):
            shard = folder / operator.folder / name
            _write(shard, _shard_text(kernels))
            flags = with_flags(kernels[0].flags, extra_flags)
            compiles.append(_compile_command(operator.script, shard, output, flags))
            listings.append(["python3", "gen_output_json.py", str(shard), output, str(listing)])
    for name, commands in ((COMPILE_COMMANDS, compiles), (LIST_COMMANDS, listings)):
        _write(folder / name, "".join(f"{shlex.join(command)}\n" for command in commands))


def _named_shards(operator: Operator, threads: int | None) -> Iterator[tuple[str, list[Kernel]]]:
    for mode, shards in groupby(split(operator.kernels, threads), key=lambda shard: shard[0].mode):
        for number, shard in enumerate(shards):
            yield f"{operator.name}_binary_{mode}.json_{number}", shard


def _shard_text(kernels: Sequence[Kernel]) -> str:
    documents = [json.loads(kernel.document) for kernel in kernels]
    entries = [document["op_list"][0] for document in documents]
    return json.dumps(documents[0] | {"op_list": entries}, indent=2)


def _compile_command(script: Path, shard: Path, output: str, flags: Mapping[str, str]) -> list[str]:
    leading = {
        "main_func": flags["main_func"],
        "input_param": str(shard),
        "soc_version": flags["soc_version"],
        "output": output,
    }
    return ["asc_opc", str(script), *(f"--{flag}={value}" for flag, value in {**leading, **flags}.items())]


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Choose another folder.") from None
