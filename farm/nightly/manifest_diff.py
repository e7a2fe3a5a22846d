"""What differs between two runs, by their manifests."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath

from farm.cann.check.compare import Difference, kind_of_file
from farm.publish.run_manifest import CellManifest, RunManifest

DIGEST_SHOWN = 12


def compare_runs(a: RunManifest, b: RunManifest) -> list[Difference]:
    """Of their kernels, lists and indexes. Each path starts with its cell."""
    in_a, in_b = ({(c.scope, path): d for c in run.cells for path, d in c.files.items()} for run in (a, b))
    differences = []
    for key in sorted(in_a.keys() | in_b.keys()):
        if in_a.get(key) != in_b.get(key):
            one, other = (
                f"sha256 {side[key][:DIGEST_SHOWN]}" if key in side else "absent" for side in (in_a, in_b)
            )
            differences.append(Difference(kind_of_file(key[1]), "/".join(key), None, one, other))
    return differences


def describe_origins(a: RunManifest, b: RunManifest) -> Iterator[str]:
    """What may explain the differences."""
    if a.toolkit_summary != b.toolkit_summary:
        yield f"toolkit: {a.toolkit_summary or None} in A, {b.toolkit_summary or None} in B"
    commits = {cell.scope: cell.commit for cell in a.cells}
    for cell in b.cells:
        if commits.get(cell.scope, cell.commit) != cell.commit:
            yield f"commit of {cell.scope}: {commits[cell.scope]} in A, {cell.commit} in B"


def operators_with_other_objects(earlier: Iterable[CellManifest], now: CellManifest) -> list[str]:
    """Each is compared with the first of the `earlier` cells that has it."""
    left, changed = _objects(now), []
    for before in earlier:
        objects = _objects(before)
        for folder in objects.keys() & left.keys():
            old, new = objects[folder], left.pop(folder)
            # A cell that has failed may lack some kernels of an operator.
            paths = old.keys() | new.keys() if before.complete and now.complete else old.keys() & new.keys()
            if any(old.get(path) != new.get(path) for path in paths):
                changed.append(now.operators.get(folder, folder))
        if before.complete:
            break
    return sorted(changed)


def _objects(cell: CellManifest) -> dict[str, dict[str, str]]:
    by_folder: dict[str, dict[str, str]] = defaultdict(dict)
    for path, digest in cell.files.items():
        if path.endswith(".o"):
            by_folder[PurePosixPath(path).parent.name][path] = digest
    return by_folder
