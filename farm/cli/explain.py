"""`farm explain`: says why each kernel would be compiled."""

from typing import Any

import click

from farm.cli.common import options
from farm.cli.common.options import echo_json
from farm.cli.common.selection import preview_cache, selected_plans, services_for
from farm.system.text import counted, printable


@click.command("explain")
@click.argument("operators", metavar="OP...", nargs=-1)
@options.selection
@options.allow_stale
@options.toolkit
@options.debugging
@options.as_json
def command(operators: tuple[str, ...], **flags: Any) -> None:
    """Say which of an operator's kernels a build would compile, and what has changed since their last.

    \b
    Example:
      farm explain MatMulV3 --tree ops-nn
    """
    flags["ops"] += options.split_words(operators)
    settings = options.settings_from(flags)
    plans = selected_plans(flags, settings)
    kernels = preview_cache(services_for(plans, flags, settings), plans, flags)
    if flags["as_json"]:
        rows = [
            {"soc": k.target.scope, "operator": k.target.name, "kernel": k.step.name}
            | {"cached": k.result is not None, "reason": k.reason or None}
            | {"only_library_changed": k.only_library_changed, "tiling_keys": k.tiling_keys}
            for k in kernels
        ]
        echo_json({"kernels": rows})
        return
    for target in dict.fromkeys(kernel.target for kernel in kernels):
        own = [kernel for kernel in kernels if kernel.target is target]
        misses = sum(kernel.result is None for kernel in own)
        click.echo(f"{target.name} ({target.scope}): {misses} of {counted(len(own), 'kernel')} to compile")
        for kernel in own:
            click.echo(printable(f"  {kernel.step.name}: {kernel.reason or 'cached'}"))
        kept = sum(kernel.tiling_keys or 0 for kernel in own if kernel.only_library_changed)
        if kept and settings.tiling_keys == "farm":
            click.echo(
                f"  {counted(kept, 'tiling key')} will come from the cache, unless the library has changed "
                f"the tiling struct of {target.name}."
            )
