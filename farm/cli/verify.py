"""`farm verify`: learns whether the compiler is reproducible."""

from typing import Any

import click

from farm.cli.common import options
from farm.cli.common.build import conclude, run_build
from farm.cli.common.selection import compile_options, select, title
from farm.coordinator.build import Build
from farm.errors import Exit
from farm.kernels.recompile import verify
from farm.local_fallback import services_for_build
from farm.system.text import counted


@click.command("verify")
@options.selection
@click.option("--sample", type=click.IntRange(min=1), metavar="N", help="Only N kernels, chosen at random.")
@options.allow_stale
@options.scheduling
@options.toolkit
@options.debugging
@options.as_json
def command(**flags: Any) -> None:
    """Recompile a tree's cached kernels, on another host if possible, and report those that differ.

    Exits 1 if any does. It changes neither the cache nor the output.

    \b
    Example:
      farm verify --tree ops-math --sample 50
    """
    settings = options.settings_from(flags | {"keep_going": True})
    (selection, selected), compiling = select(flags, settings), compile_options(flags)
    plans = selected.plans
    services = services_for_build(settings, [plan.soc for plan in plans], simulate=flags["simulate"])

    def produce(build: Build) -> None:
        build.usage.note_tree(selection.request.root)
        if not all(plan.is_emptied for plan in plans):
            verify(build, plans, compiling, selection.state, flags["sample"])

    name = title(selection.request.root, services.socs, flags)
    journal = run_build(services, "verify", name, produce, flags, selected.extra_json)
    if journal.build.exit_code == Exit.OK:
        kernels = {(step.scope, step.name) for step in journal.work}
        click.echo(f"No difference in {counted(len(kernels), 'recompiled kernel')}.", err=flags["as_json"])
    conclude(journal, flags)
