"""Where the output roots of a build are."""

import os
from collections.abc import Sequence
from pathlib import Path

from farm.cann.plan.plan import Plan
from farm.cann.tree import Tree
from farm.errors import InputError


def output_roots(plans: Sequence[Plan], output: str | None, *, simulate: bool) -> list[tuple[Plan, Path]]:
    if not plans:
        return []
    paths = output_paths(plans[0].tree, [plan.soc for plan in plans], output, simulate=simulate)
    return list(zip(plans, paths, strict=True))


def output_paths(tree: Tree, socs: Sequence[str], output: str | None, *, simulate: bool) -> list[Path]:
    if output is None:
        return [default_root(tree, soc, simulate=simulate) for soc in socs]
    if not output:
        raise InputError("--output is empty. Name a folder, or leave the flag out.")
    if len(socs) > 1 and "{soc}" not in output:
        raise InputError(
            f"--output must contain {{soc}}, since several SOCs are selected: {', '.join(socs)}."
        )
    return [_named_root(output.replace("{soc}", soc)) for soc in socs]


def _named_root(output: str) -> Path:
    root = Path(os.path.abspath(os.path.expanduser(output)))
    if file := next(filter(os.path.isfile, (root, *root.parents)), None):
        raise InputError(f"--output must be a folder, but {file} is a file. Name another.")
    return root


def default_root(tree: Tree, soc: str, *, simulate: bool) -> Path:
    return tree.build / "simulated" / soc / "bin" if simulate else tree.output_root(soc)
