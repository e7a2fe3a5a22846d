"""Reads the launchers that a project generates, one for each kernel, to guess its further calls.

A launcher is `<Type>-<op>-<n>.sh`, and lies beside its kernel's input JSON. It has one call of the compiler,
with `$1` for the script and `$2` for the output folder.
"""

import os
import re
import shlex
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

from farm.cann.plan.invocation import Invocation
from farm.system.files import read_file

_NAME = re.compile(r"(\w+)-(\w+)-\d+\.sh")
_SCRIPT, _OUTPUT = (rf"\$(?:{number}|\{{{number}\}})" for number in (1, 2))
# A redirection, with the number before it, is where the compiler's words end.
_REDIRECTION = re.compile(r"\s\d[<>].*")


def launchers_beside(invocation: Invocation) -> list[Path]:
    folder = invocation.input_json.parent
    return [folder / name for name in sorted(os.listdir(folder)) if _NAME.fullmatch(name)]


def guessed_args(launcher: Path, compiler: str, invocation: Invocation) -> Iterator[list[str]]:
    """The words after the compiler's name, if the launcher is started as that of `invocation` was."""
    named = _NAME.fullmatch(launcher.name)
    assert named
    script = _script_like(invocation, *named.groups())
    text = os.fsdecode(read_file(launcher)).replace("\\\n", "")
    for line in re.findall(rf'(?m)^[^#\n]*?(?<![\w./-]){compiler}\s+"?{_SCRIPT}"?(\s.*)', text):
        words = shlex.shlex(
            re.sub(_OUTPUT, ".", _REDIRECTION.sub("", line)), posix=True, punctuation_chars=True
        )
        words.whitespace_split = True
        try:
            flags = list(takewhile(lambda word: word[:1] not in "();<>|&", words))
        except ValueError:
            continue
        if script and not any("$" in flag for flag in flags):
            yield [str(script), *flags]


def _script_like(invocation: Invocation, op_type: str, op_file: str) -> Path | None:
    if (op_type, op_file) == (invocation.op_type, invocation.output.name):
        return invocation.script
    folder, name = invocation.script.parent, invocation.script.stem
    if name not in (invocation.op_type, invocation.output.name):
        return None
    own_folder = folder.with_name(op_file) if folder.name == invocation.output.name else folder
    return own_folder / f"{op_type if name == invocation.op_type else op_file}.py"
