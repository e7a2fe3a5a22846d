"""`farm compare`: what differs between two output roots, or two runs of a nightly."""

import sys
from collections import Counter
from dataclasses import asdict
from itertools import groupby
from pathlib import Path

import click

from farm.cann.check.compare import Difference, compare_roots
from farm.cli.common.options import PATH, echo_json, settings_from
from farm.errors import Exit, InputError
from farm.nightly.manifest_diff import compare_runs, describe_origins
from farm.publish.run_manifest import RunManifest, read_manifest
from farm.report.saved_journal import find_run
from farm.system.text import printable

FIELDS_SHOWN_PER_FILE = 10


@click.command("compare")
@click.argument("a", type=PATH)
@click.argument("b", type=PATH)
@click.option("--json", "as_json", is_flag=True, help="Print every difference as one JSON object.")
def command(a: Path, b: Path, as_json: bool) -> None:
    """Compare the kernels, lists and index of two output roots, or of two runs of a nightly.

    Exits 1 if anything differs.

    \b
    Example:
      farm compare upstream/build/binary/ascend910b/bin build/binary/ascend910b/bin
      farm compare archive/latest archive/2026-08-15_0042
    """
    runs = [_manifest_at(place) for place in (a, b)]
    if runs[0] and runs[1]:
        differences, origins = compare_runs(runs[0], runs[1]), list(describe_origins(runs[0], runs[1]))
    elif any(runs):
        raise InputError(f"Of {a} and {b}, only one is a nightly's run. Name two runs, or two output roots.")
    else:
        differences, origins = compare_roots(a, b), []
    if as_json:
        report = {"a": str(a), "b": str(b), "equal": not differences, "origins": origins}
        echo_json(report | {"differences": list(map(asdict, differences))})
    else:
        for line in origins:
            click.echo(printable(line))
        _print(differences, "runs have the same kernels" if any(runs) else "roots are equal")
    sys.exit(Exit.FAILED if differences else 0)


def _manifest_at(place: Path) -> RunManifest | None:
    if place.is_dir():
        return read_manifest(place)
    if run := find_run(settings_from().home, str(place)):
        return read_manifest(run)
    raise click.BadParameter(f"{place} is neither a folder nor the name of a nightly's run.")


def _print(differences: list[Difference], if_equal: str) -> None:
    files: Counter[str] = Counter()
    for (kind, path), group in groupby(differences, key=lambda one: (one.kind, one.path)):
        found = list(group)
        files[kind] += 1
        click.echo(f"{kind} {path}")
        for one in found[:FIELDS_SHOWN_PER_FILE]:
            click.echo(f"  {f'{one.field}: ' if one.field else ''}{one.a} in A, {one.b} in B")
        if len(found) > FIELDS_SHOWN_PER_FILE:
            click.echo(f"  and {len(found) - FIELDS_SHOWN_PER_FILE} more fields, which --json lists")
    counts = ", ".join(f"{kind} {count}" for kind, count in files.items())
    click.echo(f"Files that differ: {counts}." if files else f"The two {if_equal}.")
