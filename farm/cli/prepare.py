"""`farm prepare`: does what `farm submit --prepare` does first, and builds nothing."""

from pathlib import Path
from typing import Any

import click

from farm.cann.plan.plan import plan_builds
from farm.cann.tree import find_root, find_tree
from farm.cli.common import options
from farm.cli.common.options import say
from farm.kernels.prepare import prepare_tree
from farm.system.files import tree_lock
from farm.system.text import counted


@click.command("prepare")
@options.tree
@options.words("--soc", help="The SOCs. [the SOCs that the tree is configured for]")
@options.profile
def command(**flags: Any) -> None:
    """Configure a tree if that is needed, and bring its scripts, copies and tiling library up to date.

    \b
    Example:
      farm prepare --tree ops-math --soc ascend950
    """
    settings, root = options.settings_from(flags), find_root(flags["tree"] or Path())
    with tree_lock(root, say, alone=True):
        prepare_tree(root, flags["soc"], settings, say)
        for plan in plan_builds(find_tree(root, settings.profile), flags["soc"], []):
            for warning in plan.warnings:
                say(f"warning: {warning}")
            click.echo(f"{root} is prepared for {plan.soc}: {counted(len(plan.operators), 'operator')}.")
