"""`farm submit`: builds a tree's kernels into its config tree."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click

from farm.cann.plan.command_lists import plan_from_commands
from farm.cann.plan.plan import Plan
from farm.cann.tree import find_root
from farm.cli.common import options
from farm.cli.common.build import conclude, reports, run_build
from farm.cli.common.detach import detachable
from farm.cli.common.options import say
from farm.cli.common.selection import compile_options, select, services_for, title
from farm.kernels.submit import output_roots, submit
from farm.settings import Settings
from farm.system.files import tree_lock


@click.command("submit")
@options.selection
@options.output
@click.option(
    "--commands", type=options.PATH, metavar="DIR", help="Build what opc_cmd.sh and out_cmd.sh there list."
)
@click.option("--prepare", is_flag=True, help="First configure the tree if needed, and bring it up to date.")
@options.allow_stale
@options.threads
@options.keep_going
@options.no_cache
@options.scheduling
@options.toolkit
@options.debugging
@detachable
@reports
@options.as_json
def command(**flags: Any) -> None:
    """Compile a tree's kernels, and write its lists and index.

    \b
    Example:
      farm submit --tree ops-nn --soc ascend910b 'MatMul*' Gelu --keep-going
      farm submit --prepare --changed --detach
    """
    # The flag is not the setting of that name, which says how to prepare.
    settings, compiling = options.settings_from(flags | {"prepare": None}), compile_options(flags)
    with ExitStack() as reading:
        if flags["commands"]:
            roots, extra_json = _listed_roots(flags, settings), dict[str, Any]()
        else:
            root = find_root(flags["tree"] or Path())
            reading.enter_context(tree_lock(root, say, alone=flags["prepare"]))
            if flags["prepare"]:
                from farm.kernels.prepare import prepare_tree

                compiling = replace(compiling, tolerated=prepare_tree(root, flags["soc"], settings, say))
            plans, extra_json = select(flags, settings)
            roots = output_roots(plans, flags["output"], simulate=flags["simulate"])
        produce = partial(submit, plans=roots, options=compiling, when_read=reading.close)
        plans = [plan for plan, _ in roots]
        journal = run_build(
            services_for(plans, flags, settings), "submit", title(plans, flags), produce, flags, extra_json
        )
    conclude(journal, flags)


def _listed_roots(flags: options.Flags, settings: Settings) -> list[tuple[Plan, Path]]:
    names = ("operators", "ops", "soc", "exclude", "kernels", "changed", "prepare")
    if clashing := next((name for name in names if flags[name] not in (None, False, [])), None):
        what = "the operators" if clashing == "operators" else f"--{clashing}"
        raise click.UsageError(f"--commands builds just what its files list, so leave out {what}.")
    roots = plan_from_commands(flags["commands"], settings.profile)
    if flags["output"] or flags["simulate"]:
        return output_roots([plan for plan, _ in roots], flags["output"], simulate=flags["simulate"])
    return roots
