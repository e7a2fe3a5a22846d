"""Compares a plan with the commands that upstream's own scripts wrote when the tree was prepared."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from farm.cann.parsing import read_text
from farm.cann.plan.modes import mode_of_flag
from farm.errors import InputError, first_few

if TYPE_CHECKING:
    from farm.cann.plan.plan import Plan

# Without these, the lines of one operator and mode are equal, so there are far fewer to parse.
_PER_SHARD = re.compile(r"\s--(?:input_param|debug_dir)=\S*")
# A tree's path can have any character, and upstream does not quote it.
_SCRIPT = re.compile(r"^\s*\S+ .*?([^/\s]+\.py)'?(?=\s)")
_FOLDER = re.compile(r"\s'?--output=.*?([^/\s']+)/?'?(?=\s+'?--|\s*$)")

# By output folder, then by mode: the flags.
Compiles = dict[str, dict[str, Mapping[str, str]]]


def upstream_differences(plan: "Plan") -> list[str]:
    """Warnings. They are the alarm for a fork with other rules, and for the day upstream changes its own."""
    path = plan.tree.commands_folder(plan.soc) / "opc_cmd.sh"
    if not path.is_file():
        return []
    try:
        found = list(_differences(plan, _read_commands(path)))
    except (InputError, ValueError) as error:
        return [f"The plan was not compared with {path}: {error}"]
    lines = [f"The plan differs from upstream's own commands in {path}, and farm builds its plan."]
    return ["\n    ".join([*lines, *first_few(found)])] if found else []


def _read_commands(path: Path) -> Compiles:
    commands: Compiles = defaultdict(dict)
    # The last line counts, as upstream adds to the file each time that it prepares.
    lines = reversed(dict.fromkeys(reversed(_PER_SHARD.sub("", read_text(path, "replace")).splitlines())))
    for line in lines:
        script, folder = _SCRIPT.match(line), _FOLDER.search(line)
        if script and folder and not line.lstrip().startswith("#"):
            rest = line[script.end() : folder.start()] + line[folder.end() :]
            words = shlex.split(rest) if "'" in rest or '"' in rest else rest.split()
            pairs = (word.removeprefix("--").partition("=") for word in words if word.startswith("--"))
            flags = {flag: text for flag, _, value in pairs if (text := value.strip("'\""))}
            commands[folder[1]][mode_of_flag(flags.get("impl_mode", ""))] = flags | {"script": script[1]}
    return commands


def _differences(plan: "Plan", theirs: Compiles) -> Iterator[str]:
    for operator in plan.operators:
        ours = {kernel.mode: kernel.flags for kernel in operator.kernels}
        if operator.folder not in theirs:
            yield f"Upstream does not compile {operator.type}."
        elif ours.keys() != (modes := theirs[operator.folder]).keys():
            yield f"{operator.type} has the modes {', '.join(ours)}; upstream has {', '.join(modes)}."
        else:
            for mode, flags in ours.items():
                yield from _flag_differences(
                    operator.type, {**flags, "script": operator.script.name}, modes[mode]
                )
    if plan.complete:
        for folder in sorted(theirs.keys() - {operator.folder for operator in plan.operators}):
            yield f"Upstream also compiles {folder}."


def _flag_differences(op_type: str, ours: Mapping[str, str], theirs: Mapping[str, str]) -> Iterator[str]:
    for flag in sorted(ours.keys() | theirs.keys()):
        our, their = (flags.get(flag, "(none)") for flags in (ours, theirs))
        if our != their:
            name = "the script" if flag == "script" else f"--{flag}"
            yield f"{op_type} has {name} {our}; upstream has {their}."
