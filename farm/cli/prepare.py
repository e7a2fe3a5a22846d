"""`farm prepare`: does what `farm submit` does first, and builds nothing."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from farm.cli.common import options
from farm.cli.common.options import say
from farm.cli.common.selection import request_from, shown
from farm.kernels.planning import plan_selection
from farm.kernels.prepare import needed_preparation, prepare
from farm.kernels.prepare_failure import PreparingFailed
from farm.kernels.prepare_runner import PrepareRunner
from farm.kernels.selection import Selection
from farm.publish.locks import tree_lock
from farm.system.text import counted

ECHO_SECONDS = 0.2


@click.command("prepare")
@options.operators
@options.changed
@options.slots
@options.real_toolkit
def command(**flags: Any) -> None:
    """Configure a tree for the selected operators, and bring its scripts, copies and library up to date.

    \b
    Example:
      farm prepare --tree ops-math --soc ascend950
      farm prepare --soc ascend950 Add 'Reduce*'
    """
    settings = options.settings_from(flags)
    request = replace(request_from(flags), preparing="always")
    with tree_lock(request.root, say, alone=True):
        selection = Selection(request, settings)
        if preparation := needed_preparation(selection, wants_commands=True):
            log = settings.preparing_log(time.strftime(f"%Y%m%d-%H%M%S-{os.getpid()}", time.gmtime()))
            runner = PrepareRunner(request.root, selection.state.env, settings, log, say)
            try:
                with _echoing(log):
                    selection = prepare(selection, preparation, runner, wants_commands=True)
            except PreparingFailed as error:
                raise PreparingFailed(
                    f"Cannot prepare {request.root}: {error}", "", error.exit_code
                ) from None
        for plan in shown(plan_selection(selection)).plans:
            for warning in plan.warnings:
                say(f"warning: {warning}")
            if not plan.is_emptied:
                count = counted(len(plan.operators), "operator")
                click.echo(f"{request.root} is prepared for {plan.soc}: {count}.")
        if extent := selection.describe_limit():
            click.echo(extent)
        selection.state.files.save_memo()


@contextlib.contextmanager
def _echoing(log: Path) -> Iterator[None]:
    """Copies the log to stderr as it grows."""
    ended = threading.Event()

    def echo() -> None:
        with open(log, "rb") as file:
            while not ended.wait(ECHO_SECONDS):
                click.echo(file.read(), nl=False, err=True)
            click.echo(file.read(), nl=False, err=True)

    (thread := threading.Thread(target=echo, name="echo", daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
