"""The run.sh of `farm repro`, which runs an action as a worker would."""

import sys
from collections.abc import Iterator, Mapping
from shlex import quote

from farm.action import DEVICE
from farm.cann.compiler.environment import CALL_ENV
from farm.cann.names import OUTPUT_FOLDER, WORK_FOLDER
from workers.execute.sandbox import Sandbox

_MAKE_LIST = """\
import pathlib, sys
from farm.action import Action
from farm.cann.actions import make_list
files = {str(path): path.read_bytes() for path in pathlib.Path().rglob("*.json")}
try:
    sys.stdout.buffer.write(make_list(Action.model_validate_json(sys.argv[1]), files))
except ValueError as error:
    sys.exit(str(error))
"""


def run_script(sandbox: Sandbox, host_env: Mapping[str, str], device_variable: str, what: str) -> str:
    """`host_env` is what a worker on this host would give its actions."""
    lines = ["#!/usr/bin/env bash", f"# Runs {what!r} again. Its paths are absolute, so do not move it."]
    if sandbox.action.kind == "output_json":
        lines += _listing(sandbox)
    else:
        lines += [_fresh_folders(sandbox), *_call(sandbox, host_env, device_variable)]
    return "\n".join(lines) + "\n"


def _listing(sandbox: Sandbox) -> Iterator[str]:
    yield f"cd {quote(str(sandbox.root))} || exit"
    yield f"exec {quote(sys.executable)} -c {quote(_MAKE_LIST)} {quote(sandbox.action.encode().decode())}"


def _fresh_folders(sandbox: Sandbox) -> str:
    names = ["home", "tmp"]
    if sandbox.action.kind == "compile":
        names += [f"{sandbox.root.name}/{name}" for name in (OUTPUT_FOLDER, WORK_FOLDER)]
    fresh = " ".join(names)
    return f"cd {quote(str(sandbox.root.parent))} && rm -rf {fresh} && mkdir {fresh} || exit"


def _call(sandbox: Sandbox, host_env: Mapping[str, str], device_variable: str) -> Iterator[str]:
    def word(text: str) -> str:
        return f'"${{{device_variable}:-0}}"'.join(map(quote, text.split(DEVICE)))

    private = {"HOME": str(sandbox.root.with_name("home")), "TMPDIR": str(sandbox.root.with_name("tmp"))}
    command, is_compile = sandbox.command({**host_env, **private}), sandbox.action.kind == "compile"
    variables = [f"{quote(name)}={word(value)}" for name, value in command.env.items()]
    if is_compile:
        variables += [f"{name}={value}" for name, value in CALL_ENV.items()]
        variables.append('TILINGKEY_PARALLEL_JOB="$(nproc)"')
    else:
        variables.append(f'${{{device_variable}+"{device_variable}=${device_variable}"}}')
    yield f"cd {quote(command.cwd)} || exit"
    yield " \\\n  ".join(["env -i", *variables, *map(word, command.args)]) + " || exit"
    if is_compile:
        yield "\n# The compiler can exit 0 and write nothing."
        yield f"ls {quote(str(sandbox.root / OUTPUT_FOLDER))}/*.o"
