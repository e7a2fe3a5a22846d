"""Recreates a step's sandbox, with a run.sh that runs its action as a worker would."""

import shlex
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from shlex import quote

from farm.action import DEVICE, Action, Inputs, without_host_headers
from farm.cann.compiler.environment import CALL_ENV
from farm.cann.compiler.toolkit import is_simulated
from farm.cann.names import OUTPUT_FOLDER, WORK_FOLDER
from farm.errors import InputError
from farm.settings import Settings
from farm.store.store import Store
from farm.system.removal import remove_tree
from farm.toolkits import local_toolkit, with_toolkit
from workers.execute.input_cache import InputCache
from workers.execute.installation import Installation
from workers.execute.isolation import Isolation
from workers.execute.sandbox import PRIVATE_FOLDERS, Sandbox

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


def installation_for(action: Action, settings: Settings) -> Installation:
    """What a worker on this host would give the action."""
    settings = with_toolkit(settings, without_host_headers(action.toolkit))
    installation = Isolation(settings).installation(
        *local_toolkit(settings, simulate=is_simulated(action.toolkit))
    )
    return installation.for_action(action, settings.pass_env)


def run_script(sandbox: Sandbox, device_variable: str, what: str) -> str:
    lines = ["#!/usr/bin/env bash", f"# Runs {what!r} again. Its paths are absolute, so do not move it."]
    if sandbox.action.kind == "output_json":
        lines += _listing(sandbox)
    else:
        lines += [_fresh_folders(sandbox), *_call(sandbox, device_variable)]
    return "\n".join(lines) + "\n"


def _listing(sandbox: Sandbox) -> Iterator[str]:
    yield f"cd {quote(str(sandbox.root))} || exit"
    yield f"exec {quote(sys.executable)} -c {quote(_MAKE_LIST)} {quote(sandbox.action.encode().decode())}"


def _fresh_folders(sandbox: Sandbox) -> str:
    names = [f"{sandbox.folder.private.name}/{name}" for name in PRIVATE_FOLDERS.values()]
    if sandbox.action.kind == "compile":
        names += [f"{sandbox.root.name}/{name}" for name in (OUTPUT_FOLDER, WORK_FOLDER)]
    fresh = " ".join(names)
    return f"cd {quote(str(sandbox.root.parent))} && rm -rf {fresh} && mkdir {fresh} || exit"


def _call(sandbox: Sandbox, device_variable: str) -> Iterator[str]:
    def word(text: str) -> str:
        return f'"${{HOST_DEVICE_ID:-${{{device_variable}:-0}}}}"'.join(map(quote, text.split(DEVICE)))

    is_compile = sandbox.action.kind == "compile"
    command = sandbox.command(*[OUTPUT_FOLDER] * is_compile).as_started()
    variables = [f"{quote(name)}={word(value)}" for name, value in command.env.items()]
    if is_compile:
        variables += [f"{name}={value}" for name, value in CALL_ENV.items()]
        variables.append('TILINGKEY_PARALLEL_JOB="$(nproc)"')
    else:
        variables.append(f'${{{device_variable}+"{device_variable}=${device_variable}"}}')
    yield f"cd {quote(command.cwd)} || exit"
    words = " ".join(("\\\n  " if arg.startswith("--") else "") + word(arg) for arg in command.args)
    yield " \\\n  ".join(["env -i", *variables, words]) + " || exit"
    if is_compile:
        yield "\n# The compiler can exit 0 and write nothing."
        yield f"ls {quote(str(sandbox.root / OUTPUT_FOLDER))}/*.o"


def empty_folder(folder: Path) -> Path:
    root = folder.resolve()
    if ":" in str(root):
        raise InputError(
            f"{root} has a colon, so a search path that names it would be split there. Name another folder."
        )
    try:
        root.mkdir(parents=True, exist_ok=True)
        if any(root.iterdir()):
            raise InputError(f"{folder} is not empty. Name a new folder, or remove that one.")
    except OSError as error:
        raise InputError(f"Cannot make the folder {folder}: {error.strerror}. Name another.") from error
    return root


def fill_sandbox(sandbox: Sandbox, inputs: Inputs, store: Store) -> None:
    try:
        with tempfile.TemporaryDirectory(dir=sandbox.root.parent) as scratch:
            cache = InputCache(store, Path(scratch, "inputs"), limit=0)
            sandbox.fill(inputs, cache, writable=True)
    except BaseException:
        remove_tree(sandbox.root)
        raise


def differences_from_build(sandbox: Sandbox, installation: Installation) -> Iterator[str]:
    action, path, own = sandbox.action, str(sandbox.root.parent), installation.toolkit
    if installation.not_isolated:
        yield f"run.sh is not isolated, since {installation.not_isolated}"
    if action.kind == "compile" and not sandbox.namespaces and shlex.quote(path) != path:
        yield f"{path} has spaces or special characters, which the compiler does not quote. It may fail."
    if own and without_host_headers(own.id) == without_host_headers(action.toolkit):
        # A job's toolkit says nothing of headers.
        if action.kind == "compile" and own.id != action.toolkit:
            yield f"the build used toolkit {action.toolkit}, whose hosts may have other C++ headers."
    elif action.toolkit:
        yield (
            f"the build used toolkit {action.toolkit}, and this shell has {own.id if own else 'none'}. "
            "To use the build's, source its set_env.sh and run farm repro again."
        )
