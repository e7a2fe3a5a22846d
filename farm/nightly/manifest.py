"""A run's manifest: what was built, from which commit, with which toolkit, and when."""

from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from farm import __version__
from farm.action import digest_of
from farm.journal import SUCCEEDED, BuildState, Journal, StepState, Text
from farm.nightly.matrix import Cell

MANIFEST_FILE = "manifest.json"


class CellManifest(BaseModel):
    tree: Text
    soc: str
    path: Text
    commit: str | None
    # Every kernel was built and published.
    complete: bool
    output: Text | None
    prepare_seconds: float
    compile_seconds: float
    # The SHA-256 of each file that the runtime reads, by its path in the output root.
    files: dict[str, str]


class Manifest(BaseModel):
    version: Literal[1] = 1
    farm: str = __version__
    run: str
    build: str
    state: BuildState
    toolkit: str | None
    simulated: bool
    started: datetime
    finished: datetime
    cells: list[CellManifest]
    packages: dict[str, StepState]


def describe_cell(cell: Cell, journal: Journal) -> CellManifest:
    steps = [step for step in journal.steps.values() if step.scope == cell.scope]
    # A build without an error has published each operator whose steps all succeeded, and the index.
    root = None if journal.build.error else cell.root
    return CellManifest(
        tree=cell.tree.label,
        soc=cell.soc,
        path=cell.tree.path,
        commit=cell.commit,
        complete=bool(root) and all(step.state in SUCCEEDED for step in steps),
        output=str(root) if root else None,
        prepare_seconds=cell.preparing.seconds,
        compile_seconds=round(
            sum(s.seconds for s in steps if s.kind == "compile" and s.state != "cached"), 3
        ),
        files=_digests(root, cell.soc) if root else {},
    )


def manifest_of(
    run: str, journal: Journal, cells: Sequence[CellManifest], packages: dict[str, StepState]
) -> Manifest:
    build = journal.build
    return Manifest(
        run=run,
        build=build.id,
        state=build.state,
        toolkit=build.toolkit or None,
        simulated=build.simulated,
        started=datetime.fromtimestamp(build.started, timezone.utc),
        finished=datetime.fromtimestamp(build.updated, timezone.utc),
        cells=list(cells),
        packages=packages,
    )


def _digests(root: Path, soc: str) -> dict[str, str]:
    paths = sorted(path for folder in (root / soc, root / "config" / soc) for path in folder.rglob("*"))
    return {str(path.relative_to(root)): digest_of(path.read_bytes()) for path in paths if path.is_file()}
