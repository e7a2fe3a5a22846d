"""`farm submit`: builds a tree's kernels into its config tree."""

from pathlib import Path
from typing import Any

import click

from farm.cann.command_lists import plan_from_commands
from farm.cann.plan import Plan, plan_builds
from farm.cann.prepare import DEFAULT_TARGETS, prepare
from farm.cann.socs import short_name
from farm.cli import options
from farm.cli.building import conclude, reports, run_build
from farm.cli.selecting import compile_options, selected_tree, services_for, title
from farm.demo import is_demo, refresh_copies
from farm.settings import Settings
from farm.submit import output_roots, submit


@click.command("submit")
@options.selection
@options.output
@click.option(
    "--commands", type=options.PATH, metavar="DIR", help="Build what opc_cmd.sh and out_cmd.sh there list."
)
@click.option("--prepare", is_flag=True, help="First run the cmake targets that refresh build/tbe.")
@options.allow_stale
@options.threads
@options.keep_going
@options.no_cache
@options.scheduling
@options.toolkit
@options.debugging
@reports
@options.as_json
def command(**flags: Any) -> None:
    """Compile a prepared tree's kernels, and write its lists and index.

    \b
    Example:
      farm submit --tree ops-nn --soc ascend910b --ops 'MatMul*,Gelu' --keep-going
    """
    settings = options.settings_from(flags)
    compiling = compile_options(flags)
    roots = _listed_roots(flags, settings) if flags["commands"] else _planned_roots(flags, settings)
    plans = [plan for plan, _ in roots]
    services = services_for(plans, flags, settings)
    conclude(run_build(services, "submit", title(plans, flags), lambda b: submit(b, roots, compiling)), flags)


def _planned_roots(flags: options.Flags, settings: Settings) -> list[tuple[Plan, Path]]:
    tree = selected_tree(flags, settings)
    if flags["prepare"] and is_demo(tree.root):
        refresh_copies(tree.root)
    elif flags["prepare"]:
        socs = list(map(short_name, flags["soc"])) or tree.configured_socs() or tree.socs()
        prepare(tree, socs, settings.prepare_targets or DEFAULT_TARGETS)
    plans = plan_builds(tree, flags["soc"], flags["ops"])
    return output_roots(plans, flags["output"], simulate=flags["simulate"])


def _listed_roots(flags: options.Flags, settings: Settings) -> list[tuple[Plan, Path]]:
    if clashing := [name for name in ("soc", "ops", "prepare") if flags[name]]:
        raise click.UsageError(f"--commands builds just what its files list, so leave out --{clashing[0]}.")
    roots = plan_from_commands(flags["commands"], settings.profile)
    if flags["output"] or flags["simulate"]:
        return output_roots([plan for plan, _ in roots], flags["output"], simulate=flags["simulate"])
    return roots
