"""The run.sh of `farm repro`, which runs an action as a worker would."""

import sys
from collections.abc import Iterator
from shlex import quote

from farm.action import DEVICE, Action
from farm.cann.compiler import CALL_ENV
from farm.cann.environment import ALLOWED, FINGERPRINTED, FORBIDDEN
from farm.cann.steps import OUTPUT_FOLDER, WORK_FOLDER
from farm.settings import Settings
from farm.simulator import simulated_environment
from workers.sandbox import SEARCH_PATHS, Sandbox

_MAKE_LIST = """\
import pathlib, sys
from farm.action import Action
from farm.cann.steps import make_list
files = {str(path): path.read_bytes() for path in pathlib.Path().rglob("*.json")}
try:
    sys.stdout.buffer.write(make_list(Action.model_validate_json(sys.argv[1]), files))
except ValueError as error:
    sys.exit(str(error))
"""


def run_script(sandbox: Sandbox, settings: Settings, what: str) -> str:
    lines = ["#!/usr/bin/env bash", f"# Runs {what!r} again. Its paths are absolute, so do not move it."]
    if sandbox.action.kind == "output_json":
        lines += _listing(sandbox)
    else:
        lines += [*_toolkit(sandbox.action, settings), *_folders(sandbox), *_call(sandbox, settings)]
    return "\n".join(lines) + "\n"


def _listing(sandbox: Sandbox) -> Iterator[str]:
    yield f"cd {quote(str(sandbox.root))} || exit"
    yield f"exec {quote(sys.executable)} -c {quote(_MAKE_LIST)} {quote(sandbox.action.encode().decode())}"


def _toolkit(action: Action, settings: Settings) -> Iterator[str]:
    if settings.toolkit_env:
        yield f"source {quote(str(settings.toolkit_env))} || exit"
    if sys.prefix != sys.base_prefix:
        yield "\n# Workers leave out farm's virtualenv, whose python3 lacks the compiler's packages."
        yield f"own={quote(f':{sys.prefix}/bin:')}"
        yield 'PATH=:$PATH:; PATH=${PATH//"$own"/:}; PATH=${PATH#:}; PATH=${PATH%:}'
    if action.toolkit.startswith("simulated-"):
        yield "\n# The build was SIMULATED."
        for name, value in simulated_environment(settings.home).items():
            yield f"{name}={quote(value)}" + ":$PATH" * (name == "PATH")


def _folders(sandbox: Sandbox) -> Iterator[str]:
    fresh = ["home", "tmp"]
    if sandbox.action.kind == "compile":
        fresh += [f"{sandbox.root.name}/{name}" for name in (OUTPUT_FOLDER, WORK_FOLDER)]
    yield f"\nrepro={quote(str(sandbox.root.parent))}"
    yield f'cd "$repro" && rm -rf {" ".join(fresh)} && mkdir {" ".join(fresh)} || exit'


def _call(sandbox: Sandbox, settings: Settings) -> Iterator[str]:
    action, command = sandbox.action, sandbox.command({})
    is_compile = action.kind == "compile"
    kept = [name for name in (*ALLOWED, *FINGERPRINTED, *settings.pass_env) if name not in FORBIDDEN]
    kept += [] if is_compile else [settings.device_variable]
    yield f"cd {quote(command.cwd)} || exit"
    yield "\n# Only these of your variables reach the command."
    yield "kept=()"
    yield f"for name in {' '.join(map(quote, kept))}; do"
    yield '  [ -z "${!name+set}" ] || kept+=("$name=${!name}")'
    yield "done"
    variables = {"HOME": '"$repro/home"', "TMPDIR": '"$repro/tmp"'}
    variables |= {name: _word(value, settings) for name, value in command.env.items()}
    for name in variables.keys() & set(SEARCH_PATHS):
        before, after = f'"${{{name}:+${name}:}}"', f'"${{{name}:+:${name}}}"'
        variables[name] = before + variables[name] if is_compile else variables[name] + after
    if is_compile:
        variables |= {**CALL_ENV, "TILINGKEY_PARALLEL_JOB": '"$(nproc)"'}
    words = [f"{quote(name)}={value}" for name, value in variables.items()]
    words += [_word(arg, settings) for arg in command.args]
    yield " \\\n  ".join(['env -i "${kept[@]}"', *words]) + " || exit"
    if is_compile:
        yield "\n# The compiler can exit 0 and write nothing."
        yield f'ls "$repro"/{sandbox.root.name}/{OUTPUT_FOLDER}/*.o'


def _word(text: str, settings: Settings) -> str:
    return f'"${{{settings.device_variable}:-0}}"'.join(map(quote, text.split(DEVICE)))
