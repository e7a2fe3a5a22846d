"""`farm explain`: says why each kernel would be compiled."""

from typing import Any

import click

from farm.cli.common import options
from farm.cli.common.options import echo_json
from farm.cli.common.selection import preview_cache, select_as_a_build_would, services_for
from farm.system.text import counted, printable


@click.command("explain")
@options.selection
@options.local
@options.allow_stale
@options.toolkit
@options.debugging
@options.as_json
def command(**flags: Any) -> None:
    """Say which kernels a build would compile, and what has changed since their last build.

    \b
    Example:
      farm explain MatMulV3 --tree ops-nn
    """
    settings = options.settings_from(flags)
    selection, selected = select_as_a_build_would(flags, settings)
    kernels = preview_cache(services_for(selected.plans, flags, settings), selection, selected, flags)
    if flags["as_json"]:
        rows = [
            {"soc": k.target.scope, "operator": k.target.name, "kernel": k.step.name}
            | {"cached": k.result is not None, "reason": k.reason or None, "rest_of_reason": k.rest_of_reason}
            | {"only_library_changed": k.only_library_changed, "tiling_keys": k.tiling_keys}
            for k in kernels
        ]
        echo_json({"kernels": rows} | selected.extra_json)
        return
    for target in dict.fromkeys(kernel.target for kernel in kernels):
        own = [kernel for kernel in kernels if kernel.target is target]
        misses = sum(kernel.result is None for kernel in own)
        click.echo(f"{target.name} ({target.scope}): {misses} of {counted(len(own), 'kernel')} to compile")
        for kernel in own:
            click.echo(printable(f"  {kernel.step.name}: {kernel.reason or 'cached'}"))
        if rest := dict.fromkeys(change for kernel in own for change in kernel.rest_of_reason):
            click.echo(printable(f"  The other changes: {', '.join(rest)}"))
        kept = sum(kernel.tiling_keys or 0 for kernel in own if kernel.only_library_changed)
        if kept and settings.tiling_keys == "farm":
            click.echo(
                f"  {counted(kept, 'tiling key')} will come from the cache, unless the library has changed "
                f"the tiling struct of {target.name}."
            )
