"""A folder's manifest: one entry for each owner of files, such as an operator, a job or a nightly's run."""

import contextlib
import os
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from farm.action import InnerPath
from farm.journal import Text
from farm.system.files import as_text, read_file

# All that farm keeps for itself in a folder is in here.
RECORDS = ".farm"
MANIFEST = f"{RECORDS}/manifest"


class OperatorOrigin(BaseModel):
    type: str
    list_name: InnerPath
    # The digest of the prepared sources that it was built from.
    sources: str
    # The digest of all the files that users edit and that can change it. Empty for a stale tree.
    fingerprint: str = ""
    # The file in the tree that defined it.
    definition: str = ""
    # It lacks some of its kernels or tiling keys.
    is_partial: bool = False


class RunName(BaseModel):
    """A run whose folder has another name was renamed or copied, and is then the user's."""

    name: str
    number: int
    trees: list[str] = []


class Entry(BaseModel):
    version: Literal[1] = 1
    # The SHA-256 of each file, by its path in the folder.
    files: dict[InnerPath, Text] = {}
    # These folders hold the owner's files and nothing else.
    folders: list[InnerPath] = []
    # The tree, job file or nightly file, as `relative_source` gives it.
    source: str = ""
    # When the build began to read its sources.
    read_at: float = 0
    toolkit: str = ""
    # The debugging flags that the kernels were built with.
    flags: list[str] = []
    # The action of each step that made files, by the step's name.
    actions: dict[str, str] = {}
    operator: OperatorOrigin | None = None
    # The folders of all of a tree's operators, in the entry of a build that had the whole tree.
    planned: list[str] = []
    # In the entry of an index: the `read_at` of the last build of each operator, even if it changed nothing.
    built_at: dict[str, float] = {}
    run: RunName | None = None

    def encode(self) -> bytes:
        return self.model_dump_json(exclude={name for name, value in self if not value}).encode()


def relative_source(folder: Path, source: Path) -> str:
    """The path is relative, so that it still holds when a source is moved together with its output."""
    return as_text(os.path.relpath(source, folder.resolve()))


def entry_path(folder: Path, owner: str) -> Path:
    return folder / MANIFEST / f"{owner}.json"


def read_entry(folder: Path, owner: str) -> Entry | None:
    """A damaged entry counts as none."""
    with contextlib.suppress(OSError, ValidationError):
        return Entry.model_validate_json(read_file(entry_path(folder, owner)))
    return None


def names_in(folder: Path, group: str) -> list[str]:
    """The owners `<group>/<name>` that have entries, and the groups within this one."""
    with contextlib.suppress(OSError):
        return sorted(
            name.removesuffix(".json") for name in os.listdir(folder / MANIFEST / group) if name[0] != "."
        )
    return []
