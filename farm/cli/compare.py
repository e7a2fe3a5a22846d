"""`farm compare`: what differs between two output roots."""

import sys
from collections import Counter
from dataclasses import asdict
from itertools import groupby
from pathlib import Path

import click

from farm.cann.check.compare import Difference, compare_roots
from farm.cli.common.options import echo_json
from farm.errors import Exit

FIELDS_SHOWN_PER_FILE = 10
_ROOT = click.Path(exists=True, file_okay=False, path_type=Path)


@click.command("compare")
@click.argument("a", type=_ROOT)
@click.argument("b", type=_ROOT)
@click.option("--json", "as_json", is_flag=True, help="Print every difference as one JSON object.")
def command(a: Path, b: Path, as_json: bool) -> None:
    """Compare the kernels, lists and index of two output roots.

    Exits 1 if anything differs.

    \b
    Example:
      farm compare upstream/build/binary/ascend910b/bin build/binary/ascend910b/bin
    """
    differences = compare_roots(a, b)
    if as_json:
        report = {"a": str(a), "b": str(b), "equal": not differences}
        echo_json(report | {"differences": list(map(asdict, differences))})
    else:
        _print(differences)
    sys.exit(Exit.FAILED if differences else 0)


def _print(differences: list[Difference]) -> None:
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
    click.echo(f"Files that differ: {counts}." if files else "The two roots are equal.")
