"""A run's manifest: what was built, from which commit, with which toolkit, and when."""

import contextlib
from collections import defaultdict
from datetime import datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from farm import __version__
from farm.journal import BuildState, StepState, Text

MANIFEST_FILE = "manifest.json"


class CellManifest(BaseModel):
    tree: Text
    soc: str
    path: Text
    commit: str | None
    # Every kernel was built and published, and the root has passed its check.
    complete: bool
    output: Text | None
    prepare_seconds: float
    compile_seconds: float
    # The SHA-256 of each file that the runtime reads, by its path in the output root.
    files: dict[Text, str]
    # The type of each operator, by its folder; and the types that `ops` and `exclude` have left out.
    operators: dict[str, str] = {}
    left_out: list[str] = []
    # The debugging flags that the tree's cmake options ask for.
    flags: list[str] = []
    # Releases before 0.3 have only the run's.
    toolkit: str | None = None

    @property
    def scope(self) -> str:
        return f"{self.tree}:{self.soc}"


class RunManifest(BaseModel):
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
    # For each tree, the SHA-256 of each file that its `package` has archived, by its path in the run.
    package_files: dict[str, dict[Text, str]] = {}
    # The patterns of `--only`, if it was a part of a night.
    only: list[str] = []

    @property
    def toolkit_summary(self) -> str:
        """Each that was chosen for its cells. If there are several, each is followed by its trees."""
        trees = defaultdict(list)
        for cell in self.cells:
            trees[cell.toolkit].append(cell.tree)
        named = [f"{one} ({', '.join(dict.fromkeys(trees[one]))})" for one in trees if one]
        return ", ".join(sorted(named)) if named[1:] else next(filter(None, trees), self.toolkit or "")

    @property
    def is_finished(self) -> bool:
        """A whole night that ran to its end, red or green."""
        return self.state != "cancelled" and not self.only


def read_manifest(run: Path) -> RunManifest | None:
    with contextlib.suppress(OSError, ValidationError):
        return RunManifest.model_validate_json((run / MANIFEST_FILE).read_bytes())
    return None
