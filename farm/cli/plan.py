"""`farm plan`: shows what a build would do."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

import click

from farm.cann.plan.command_lists import emit_commands
from farm.cann.plan.plan import Operator, Plan, split
from farm.cli.common import options
from farm.cli.common.options import echo_json
from farm.cli.common.selection import compile_options, preview_cache, select_as_a_build_would, services_for
from farm.errors import InputError
from farm.kernels.output_paths import output_roots
from farm.kernels.planning import SelectedPlans
from farm.kernels.selection import Selection
from farm.settings import Settings
from farm.system.text import counted, duration, printable


@click.command("plan")
@options.selection
@options.output
@options.threads
@click.option("--emit-cmds", metavar="DIR", help="Write the shard files, opc_cmd.sh and out_cmd.sh there.")
@click.option("--cache", is_flag=True, help="Also show cache hits and misses, and estimate the time.")
@options.slots
@options.allow_stale
@options.toolkit
@options.debugging
@options.as_json
def command(**flags: Any) -> None:
    """Show the operators, modes, kernels and shards of a build. Only --cache needs a toolkit or Redis.

    \b
    Example:
      farm plan --tree ops-math 'Reduce*' --threads 4
      farm plan --changed origin/master
    """
    settings = options.settings_from(flags)
    part = next((name for name in ("kernels", "dtype", "tiling_key") if flags[name]), "").replace("_", "-")
    if part and flags["emit_cmds"] is not None:
        raise click.UsageError(f"--emit-cmds would write lists that lack kernels, so leave out --{part}.")
    selection, selected = select_as_a_build_would(flags, settings)
    plans, extra_json = selected.plans, selected.extra_json
    if extra_json["prepare"] and flags["emit_cmds"] is not None:
        raise InputError("--emit-cmds would write commands for outdated files. Run `farm prepare` first.")
    rows = [_row(operator, settings.threads) for plan in plans for operator in plan.operators]
    warnings = [warning for plan in plans for warning in plan.warnings]
    totals = {
        "operators": len(rows),
        "kernels": sum(len(row["kernels"]) for row in rows),
        "shards": sum(row["shards"] for row in rows),
    }
    cache = _cache_totals(selection, selected, flags, settings, rows) if flags["cache"] else None
    if flags["emit_cmds"] is not None:
        _emit(plans, flags, settings)
    if flags["as_json"]:
        echo_json({"operators": rows, "totals": totals, "cache": cache, "warnings": warnings} | extra_json)
        return
    for warning in warnings:
        click.echo(printable(f"warning: {warning}"), err=True)
    if rows:
        _print_table(rows, with_cache=cache is not None)
    click.echo(", ".join(counted(number, noun[:-1]) for noun, number in totals.items()) + ".")
    if extent := not extra_json["prepare"] and selection.describe_limit():
        click.echo(extent)
    if cache:
        click.echo(_cache_line(cache))


def _row(operator: Operator, threads: int | None) -> dict[str, Any]:
    return {
        "soc": operator.soc,
        "type": operator.type,
        "name": operator.name,
        "folder": operator.folder,
        "modes": list(dict.fromkeys(kernel.mode for kernel in operator.kernels)),
        "kernels": [kernel.name for kernel in operator.kernels],
        "shards": len(split(operator.kernels, threads)),
    }


def _cache_totals(
    selection: Selection,
    selected: SelectedPlans,
    flags: options.Flags,
    settings: Settings,
    rows: list[dict[str, Any]],
) -> dict[str, Any]:
    """Adds the misses to each row, and returns the totals."""
    from farm.kernels.cache_preview import expected_seconds
    from farm.system.host import usable_cores

    services = services_for(selected.plans, flags, settings)
    kernels = preview_cache(services, selection, selected, flags)
    misses = Counter((kernel.target.scope, kernel.target.name) for kernel in kernels if not kernel.result)
    for row in rows:
        row["misses"] = misses[row["soc"], row["type"]]
    needs = {kernel.step.needs for kernel in kernels}
    workers = services.board.workers() if services.is_remote else []
    farm_slots = sum(worker.slots for worker in workers if any(one.met_by(worker) for one in needs))
    slots = farm_slots or settings.slots or usable_cores()
    return {
        "hits": len(kernels) - misses.total(),
        "misses": misses.total(),
        "slots": slots,
        "seconds": expected_seconds(kernels, slots),
    }


def _emit(plans: list[Plan], flags: options.Flags, settings: Settings) -> None:
    pattern = flags["emit_cmds"]
    if not pattern:
        raise InputError("--emit-cmds is empty. Name a folder, or leave the flag out.")
    if len(plans) > 1 and "{soc}" not in pattern:
        pattern += "/{soc}"
    for plan, root in output_roots(plans, flags["output"], simulate=False):
        folder = Path(os.path.expanduser(pattern.replace("{soc}", plan.soc))).absolute()
        emit_commands(plan, root, folder, settings.threads, compile_options(flags).flags)
        click.echo(f"The commands for {plan.soc} are in {folder}.", err=True)


def _print_table(rows: list[dict[str, Any]], *, with_cache: bool) -> None:
    width = max((len(row["type"]) for row in rows), default=0) + 1

    def line(soc: str, name: str, kernels: object, shards: object, misses: object, modes: str) -> None:
        click.echo(
            f"{soc:<13}{name:<{max(width, 9)}}{kernels:>8}{shards:>8}{f'{misses:>8}' * with_cache}  {modes}"
        )

    line("SOC", "OPERATOR", "KERNELS", "SHARDS", "MISSES", "MODES")
    for row in rows:
        line(
            row["soc"],
            row["type"],
            len(row["kernels"]),
            row["shards"],
            row.get("misses", 0),
            ", ".join(row["modes"]),
        )


def _cache_line(cache: dict[str, Any]) -> str:
    counts = f"{cache['hits']:,} cached, {cache['misses']:,} to compile"
    if not cache["misses"]:
        return f"{counts}."
    if cache["seconds"] is None:
        return f"{counts}. There is no history yet to estimate the time from."
    return f"{counts}: about {duration(cache['seconds'])} on {counted(cache['slots'], 'slot')}."
