"""`farm repro`: recreates a step's sandbox, with a script that runs it again."""

import os
import shlex
from pathlib import Path

import click

from farm.action import Action, Inputs
from farm.cli.common import options
from farm.cli.common.status import build_argument, farm_status
from farm.errors import FarmError, InputError
from farm.report.formatting import STATE_WORDS, full_name
from farm.report.step_logs import one_named
from farm.repro import differences_from_build, empty_folder, fill_sandbox, installation_for, run_script
from farm.store.reader import MissingBlob
from farm.system.text import printable
from workers.execute.run_folders import RunFolder
from workers.execute.sandbox import Sandbox


@click.command("repro")
@build_argument
@click.argument("kernel")
@click.argument("folder", metavar="DIR", type=options.PATH)
def command(build: str, kernel: str, folder: Path) -> None:
    """Recreate a kernel's or a job's sandbox in DIR, with a run.sh that runs it again.

    KERNEL is a name, or as a failure's message gives it: SOC/name, or TREE:SOC/name in a nightly.
    DIR must be new or empty. run.sh uses the build's toolkit if `toolkits` lists it, and else this shell's.

    \b
    Example:
      farm repro mine ascend910b/Add_float16_high_performance repro && repro/run.sh
    """
    status = farm_status(build)
    journal = status.journal(status.journals.find(build))
    step = one_named(journal, kernel)
    if step.action is None:
        cause = step.message or STATE_WORDS[step.state]
        raise InputError(f"{full_name(step)} has no sandbox, since it was never sent to a worker: {cause}")
    if step.cache_from:
        raise InputError(
            f"{step.name} came from {step.cache_from}, without its inputs. Build it with --no-cache."
        )
    try:
        action = status.store_with([step.action], step.pack).get_model(Action, step.action)
        inputs = status.store_with([action.inputs], action.inputs).get_model(Inputs, action.inputs)
        store = status.store_with((file.digest for file in inputs.files.values()), action.inputs)
        installation = installation_for(action, status.settings)
        sandbox = Sandbox(action, RunFolder(empty_folder(folder)), installation)
        fill_sandbox(sandbox, inputs, store)
    except MissingBlob as error:
        raise FarmError(
            f"The inputs of {full_name(step)} were removed from the store. Build it again with --no-cache."
        ) from error
    script, what = sandbox.root.with_name("run.sh"), f"{full_name(step)} of build {journal.build.id}"
    # Within a checkout, its copies of the sources would count for --changed, and could be committed.
    script.with_name(".gitignore").write_text("*\n")
    # It holds the values of pass_env, which can be secrets.
    script.touch(0o700)
    script.write_bytes(os.fsencode(run_script(sandbox, status.settings.device_variable, what)))
    for warning in differences_from_build(sandbox, installation):
        click.echo(f"warning: {warning}", err=True)
    click.echo(printable(f"The inputs of {full_name(step)} are in {folder / 'sandbox'}. Edit them, and run:"))
    click.echo(f"  {shlex.quote(str(script))}")
    if sandbox.inside != str(sandbox.root):
        click.echo(f"The compiler sees that folder as {sandbox.inside}.")
