"""`farm repro`: recreates a step's sandbox, with a script that runs it again."""

import os
import shlex
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click

from farm.action import Action, Inputs
from farm.cli import options
from farm.cli.run_script import run_script
from farm.cli.watching import build_argument, lookout
from farm.errors import FarmError, InputError
from farm.files import remove_tree
from farm.report.steps import full_name, one_named
from farm.report.words import STATE_WORDS, printable
from farm.settings import Settings
from farm.store.store import MissingBlob, Store
from farm.toolkits import local_toolkit
from workers.input_cache import InputCache
from workers.sandbox import Sandbox


@click.command("repro")
@build_argument
@click.argument("kernel")
@click.argument("folder", metavar="DIR", type=options.PATH)
def command(build: str, kernel: str, folder: Path) -> None:
    """Recreate a kernel's or a job's sandbox in DIR, with a run.sh that runs it again.

    KERNEL is a name, or SOC/name. DIR must be new or empty.

    \b
    Example:
      farm repro last ascend910b/Add_float16_high_performance repro && repro/run.sh
    """
    farm = lookout()
    journal = farm.journal(farm.journals.find(build))
    step = one_named(journal, kernel)
    if step.action is None:
        cause = step.message or STATE_WORDS[step.state]
        raise InputError(f"{full_name(step)} has no sandbox, since it was never sent to a worker: {cause}")
    root = _empty_folder(folder)
    try:
        sandbox = Sandbox(farm.store.get_model(Action, step.action), root / "sandbox")
        _fill(sandbox, farm.store)
    except MissingBlob as error:
        raise FarmError(
            f"The inputs of {full_name(step)} have left the store. Build it again with --no-cache."
        ) from error
    script = run_script(sandbox, farm.settings, f"{full_name(step)} of build {journal.build.id}")
    (root / "run.sh").write_bytes(os.fsencode(script))
    (root / "run.sh").chmod(0o755)
    for warning in _warnings(sandbox, farm.settings):
        click.echo(f"warning: {warning}", err=True)
    click.echo(printable(f"The inputs of {full_name(step)} are in {folder / 'sandbox'}. Edit them, and run:"))
    click.echo(f"  {shlex.quote(str(root / 'run.sh'))}")


def _empty_folder(folder: Path) -> Path:
    root = folder.expanduser().resolve()
    try:
        root.mkdir(parents=True, exist_ok=True)
        if any(root.iterdir()):
            raise InputError(f"{folder} is not empty. Name a new folder, or remove that one.")
    except OSError as error:
        raise InputError(f"Cannot make the folder {folder}: {error.strerror}. Name another.") from error
    return root


def _fill(sandbox: Sandbox, store: Store) -> None:
    try:
        with tempfile.TemporaryDirectory(dir=sandbox.root.parent) as scratch:
            cache = InputCache(store, Path(scratch, "inputs"), limit=0)
            sandbox.fill(store.get_model(Inputs, sandbox.action.inputs), cache, writable=True)
    except BaseException:
        remove_tree(sandbox.root)
        raise


def _warnings(sandbox: Sandbox, settings: Settings) -> Iterator[str]:
    action, path = sandbox.action, str(sandbox.root.parent)
    if action.kind == "compile" and shlex.quote(path) != path:
        yield f"{path} has spaces or special characters, which the compiler does not quote. It may fail."
    if action.toolkit:
        _, own = local_toolkit(settings, simulate=action.toolkit.startswith("simulated-"))
        if own is None:
            yield f"asc_opc is not on PATH. Source the set_env.sh of toolkit {action.toolkit} before run.sh."
        elif own.id != action.toolkit:
            yield f"the build used toolkit {action.toolkit}, and this shell has {own.id}."
