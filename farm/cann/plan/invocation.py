"""Understands a command line of asc_opc or opc as the compiler's own parser does."""

import getopt
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from farm.cann.compiler.debug_flags import joined_debug_config
from farm.cann.plan.binary_json import read_binary_json
from farm.cann.plan.modes import mode_of_flag
from farm.cann.plan.plan import Kernel
from farm.cann.socs import short_name
from farm.errors import InputError

# In the order that a plan has them.
_FORWARDED = (
    *("main_func", "soc_version", "impl_mode", "simplified_key_mode", "op_mode"),
    *("op_debug_config", "kernel-template-input", "op_debug_level", "tiling_key", "log"),
    *("optional_input_mode", "optional_output_mode", "dynamic_param_mode"),
    *("op_relocatable_kernel_binary", "op_super_kernel_options"),
)
_CONSUMED = ("input_param", "output", "debug_dir", "deterministic", "bin_filename")
_UNSUPPORTED = ("graph", "core_type", "aicore_num")
_LONG_OPTIONS = [f"{flag}=" for flag in (*_FORWARDED, *_CONSUMED, *_UNSUPPORTED)] + ["help"]
_REQUIRED = ("main_func", "input_param", "soc_version")
_SUPPORTED_VALUES = {
    "simplified_key_mode": ("0", "1"),
    "deterministic": ("all",),
    "op_debug_level": ("0", "1", "2", "3"),
    "dynamic_param_mode": ("unfolded", "folded_with_desc"),
}


class NotUnderstood(InputError):
    """A call that only the real compiler can answer."""


@dataclass(frozen=True, slots=True)
class Invocation:
    script: Path
    output: Path
    debug_dir: Path
    op_type: str
    soc: str
    kernels: tuple[Kernel, ...]
    input_json: Path

    @property
    def wanted(self) -> "Wanted":
        return Wanted(self.output, self.input_json, [kernel.name for kernel in self.kernels], self.soc)


class Wanted(NamedTuple):
    """The kernels that a call is to write. `names` is empty if its input JSON cannot be read."""

    output: Path
    input_json: Path
    names: Sequence[str]
    soc: str = ""


def wanted_by(args: Sequence[str], cwd: Path) -> Wanted | None:
    """What any call is to write, even one that farm does not understand. None for one such as --help."""
    given = dict(re.findall(r"\0--(\w+)[=\0](?!--)([^\0]*)", "\0".join(["", *args])))
    if "input_param" not in given or "--help" in args:
        return None
    output, input_json = (Path(os.path.realpath(cwd / given.get(f, ""))) for f in ("output", "input_param"))
    soc = ""
    try:
        soc = short_name(given.get("soc_version", ""))
        names = read_binary_json(input_json).kernel_names(soc, "", given.get("impl_mode"))
    except InputError:
        names = []
    return Wanted(output, input_json, names, soc)


def parse_invocation(args: Sequence[str], cwd: Path) -> Invocation:
    """`args` are the words after the program's name. Its kernels equal those of a plan."""
    try:
        return _invocation(args, cwd)
    except InputError as error:
        raise NotUnderstood(str(error)) from None


def _invocation(args: Sequence[str], cwd: Path) -> Invocation:
    if not args or ".py" not in args[0] or args[0].startswith("-"):
        raise InputError("The first argument must be the operator's script.")
    given = _parse_flags(args[1:])
    script, input_json, output, debug_dir = (
        Path(os.path.realpath(cwd / path))
        for path in (args[0], given["input_param"], given.get("output", ""), given.get("debug_dir", ""))
    )
    if not os.path.isfile(script):
        raise InputError(f"The script {script} is missing.")
    source, soc = read_binary_json(input_json), short_name(given["soc_version"])
    names = source.kernel_names(soc, "", given.get("impl_mode"))
    source.check_names([names])
    flags = {flag: given[flag] for flag in _FORWARDED if flag in given}
    mode = mode_of_flag(given.get("impl_mode", ""))
    documents = zip(names, source.documents(names), strict=True)
    kernels = tuple(Kernel(name, mode, flags, document) for name, document in documents)
    return Invocation(script, output, debug_dir, source.op_type, soc, kernels, input_json)


def _parse_flags(words: Sequence[str]) -> dict[str, str]:
    try:
        pairs, strays = getopt.getopt(list(words), "", _LONG_OPTIONS)
    except getopt.GetoptError as error:
        raise InputError(f"The {error}.") from None
    if strays:
        raise InputError(f"{strays[0]!r} is not a flag, and the compiler ignores all that follows it.")
    given = {flag.removeprefix("--"): value for flag, value in pairs if flag != "--op_debug_config"}
    if config := joined_debug_config(value for flag, value in pairs if flag == "--op_debug_config"):
        given["op_debug_config"] = config
    _check_supported(given)
    return given


def _check_supported(given: dict[str, str]) -> None:
    for flag in (*_UNSUPPORTED, "help"):
        if flag in given:
            raise InputError(f"--{flag} is not supported. Leave it out.")
    for flag in _REQUIRED:
        if not given.get(flag):
            raise InputError(f"--{flag} is missing.")
    for flag, values in _SUPPORTED_VALUES.items():
        if flag in given and given[flag] not in values:
            raise InputError(f"--{flag}={given[flag]} is not supported, only {' or '.join(values)}.")
