"""`farm demo`: writes a small tree, and builds it with the simulated compiler."""

import shlex
from functools import partial
from pathlib import Path

import click

from farm.cann.plan.plan import plan_builds
from farm.cann.tree import find_tree
from farm.cli.common import options
from farm.cli.common.build import conclude, run_build
from farm.kernels.output_paths import output_roots
from farm.kernels.steps import CompileOptions
from farm.kernels.submit import submit
from farm.services import Services
from farm.simulator.demo_tree import refresh_demo, write_demo_tree


@click.command("demo")
@click.argument("folder", metavar="[DIR]", type=options.PATH, default="farm-demo")
def command(folder: Path) -> None:
    """Try the farm on a small made-up tree, with no toolkit and no set-up.

    \b
    Example:
      farm demo /tmp/farm-demo
    """
    # A farm's workers have real compilers, so the demo always stays on this machine.
    unwanted: dict[str, object] = dict.fromkeys(("redis_url", "store", "profile", "toolkit_env"))
    unwanted["toolkits"] = []
    settings = options.settings_from().model_copy(update=unwanted)
    write_demo_tree(folder)
    refresh_demo(folder)
    plans = plan_builds(find_tree(folder), [], [])
    roots = output_roots(plans, None, simulate=True)
    services = Services(settings, [plan.soc for plan in plans], simulate=True)
    again = shlex.join(["farm", "submit", "--simulate", "--tree", str(folder)])
    click.echo(f"The demo tree is in {folder}. This is `{again}`.", err=True)
    click.echo(f"Edit {folder}/math/add/op_kernel/add.h and run it again: only Add is compiled.", err=True)
    producer = partial(submit, plans=roots, options=CompileOptions())
    conclude(run_build(services, "demo", folder.resolve().name, producer, {}), {})
