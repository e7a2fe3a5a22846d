"""`farm wrap`: runs a command whose calls of the compiler go to the farm."""

import sys
from dataclasses import replace
from functools import partial
from typing import Any

import click

from farm.cann.socs import CHIPS
from farm.cli.common import options
from farm.cli.common.build import finish_reports, reports
from farm.kernels.steps import CompileOptions
from farm.local_fallback import services_for_build
from farm.report.summary import summary_text
from farm.system.logging import redact
from farm.system.text import printable
from farm.wrap.wrap import wrap


@click.command("wrap", context_settings={"allow_interspersed_args": False})
@click.argument("words", nargs=-1, required=True, metavar="-- COMMAND...")
@options.profile
@options.no_cache
@options.scheduling
@options.real_toolkit
@reports
def command(**flags: Any) -> None:
    """Run a command, and compile on the farm what it asks of asc_opc or opc.

    It exits with the command's status. If that is 0 although a kernel failed, it exits 1.

    \b
    Example:
      farm wrap -- bash build.sh --pkg --soc=ascend910b
      farm wrap -- pip install -e .
    """
    # Whether to go on after a failure is for the command to decide.
    settings = options.settings_from({**flags, "keep_going": True})
    compiling = CompileOptions(cache="refresh" if flags["no_cache"] else "use")
    socs = list(dict.fromkeys([*CHIPS, *map(str.lower, settings.socs)]))
    services = services_for_build(settings, socs, needs="the toolkit")
    journal = wrap(services, flags["words"], compiling, partial(finish_reports, flags=flags))
    # The calls come after the summary here, since they matter even if no step ran.
    lines = [summary_text(replace(journal, notes={}))] if journal.steps else []
    lines += (line for note in journal.notes.values() for line in note)
    lines += [f"error: {redact(journal.build.error)}"] if journal.build.error else []
    click.echo(printable("\n".join(lines)), err=True)
    sys.exit(journal.build.exit_code)
