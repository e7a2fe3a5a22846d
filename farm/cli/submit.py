"""`farm submit`: builds a tree's kernels into its config tree."""

from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import click

from farm.cann.plan.command_lists import plan_from_commands
from farm.cann.plan.plan import Plan
from farm.cli.common import options
from farm.cli.common.build import conclude, reports, run_build
from farm.cli.common.detach import detachable
from farm.cli.common.options import say
from farm.cli.common.selection import build_request_from, compile_options, title
from farm.journal import Journal
from farm.kernels.output_paths import output_roots
from farm.kernels.submit import submit
from farm.kernels.tree_build import TreeBuild
from farm.local_fallback import services_for_build
from farm.settings import Settings


@click.command("submit")
@options.selection
@options.output
@click.option(
    "--commands", type=options.PATH, metavar="DIR", help="Build what opc_cmd.sh and out_cmd.sh there list."
)
@click.option(
    "--prepare/--no-prepare",
    default=None,
    help="Also prepare a tree that someone else has prepared; or prepare none. [farm's own trees]",
)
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
    """Prepare a tree for the selected operators, compile their kernels, and write the lists and the index.

    \b
    Example:
      farm submit --tree ops-nn --soc ascend910b 'MatMul*' Gelu --keep-going
      farm submit --changed --detach
    """
    # The flag is not the setting of that name, which says how to prepare.
    settings = options.settings_from(flags | {"prepare": None})
    conclude((_build_commands if flags["commands"] else _build_tree)(flags, settings), flags)


def _build_tree(flags: options.Flags, settings: Settings) -> Journal:
    request = build_request_from(flags)
    with closing(TreeBuild(request, settings, compile_options(flags), say)) as tree:
        services = services_for_build(settings, tree.socs, simulate=flags["simulate"])
        return run_build(services, "submit", title(request.root, tree.socs, flags), tree.produce, flags)


def _build_commands(flags: options.Flags, settings: Settings) -> Journal:
    roots = _listed_roots(flags, settings)
    services = services_for_build(settings, [plan.soc for plan, _ in roots], simulate=flags["simulate"])
    produce = partial(submit, plans=roots, options=compile_options(flags))
    return run_build(services, "submit", title(roots[0][0].tree.root, services.socs, flags), produce, flags)


def _listed_roots(flags: options.Flags, settings: Settings) -> list[tuple[Plan, Path]]:
    names = ("operators", "ops", "soc", "exclude", "kernels", "dtype", "tiling_key", "changed", "prepare")
    if clashing := next((name for name in names if flags[name] not in (None, False, [])), None):
        what = "the operators" if clashing == "operators" else f"--{clashing.replace('_', '-')}"
        raise click.UsageError(f"--commands builds just what its files list, so leave out {what}.")
    roots = plan_from_commands(flags["commands"], settings.profile)
    if flags["output"] or flags["simulate"]:
        return output_roots([plan for plan, _ in roots], flags["output"], simulate=flags["simulate"])
    return roots
