"""What differs between two runs, by their manifests."""

from collections import defaultdict
from collections.abc import Iterator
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


def operators_with_other_objects(before: CellManifest, now: CellManifest) -> list[str]:
    """Of those that both have."""
    old, new = _objects(before), _objects(now)
    return sorted(now.operators.get(name, name) for name in old.keys() & new.keys() if old[name] != new[name])


def _objects(cell: CellManifest) -> dict[str, dict[str, str]]:
    by_folder: dict[str, dict[str, str]] = defaultdict(dict)
    for path, digest in cell.files.items():
        if path.endswith(".o"):
            by_folder[PurePosixPath(path).parent.name][path] = digest
    return by_folder
