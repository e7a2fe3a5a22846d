"""The note that an output root keeps of each operator that the farm published in it."""

import contextlib
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from farm.action import InnerPath


class Provenance(BaseModel):
    version: Literal[1] = 1
    type: str
    list_name: InnerPath
    # Relative to the root, so that it still holds when a tree is moved with its output.
    tree: str
    # The digest of the sources that it was built from.
    sources: str


def notes_folder(root: Path, soc: str) -> Path:
    return root / ".farm/published" / soc


def read_provenance(root: Path, soc: str) -> dict[str, Provenance]:
    """By the operator's folder. A damaged note counts as none, and is rewritten when its operator is."""
    notes = {}
    for path in notes_folder(root, soc).glob("[!.]*.json"):
        with contextlib.suppress(ValidationError):
            notes[path.stem] = Provenance.model_validate_json(path.read_bytes())
    return notes
