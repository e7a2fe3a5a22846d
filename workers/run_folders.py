"""The folders of runs, each with a sandbox in it. A compile's is used again by the next compile.

Making the dozen folders that all compiles share, and copying the tiling library, costs more than the rest
of a sandbox.
"""

import itertools
import os
from collections.abc import Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from farm.system.files import Stamp, remove_tree


class Copy(NamedTuple):
    """An input as it was put into a sandbox."""

    digest: str
    # All of its paths, if it has several.
    names: tuple[str, ...]
    stamp: Stamp


@dataclass
class RunFolder:
    path: Path
    # By path within the sandbox.
    copies: dict[str, Copy] = field(default_factory=dict)


class RunFolders:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._numbers = itertools.count(1)
        self._spare: list[RunFolder] = []

    def new(self) -> RunFolder:
        return RunFolder(self._scratch / str(next(self._numbers)))

    def spare(self) -> RunFolder:
        """It may hold an earlier compile's files, which filling its sandbox removes or checks."""
        try:
            return self._spare.pop()
        except IndexError:
            return self.new()

    def release(self, folder: RunFolder, *, reusable: bool) -> None:
        if reusable:
            self._spare.append(folder)
        else:
            remove_tree(folder.path)

    def remove_spares(self) -> None:
        for _ in range(len(self._spare)):
            remove_tree(self.spare().path)


def arrange(root: Path, folders: Set[str] = frozenset(), kept_files: Set[str] = frozenset()) -> None:
    """Leaves `root` holding just these folders and their parents, with no other file in any."""
    wanted = set()
    for folder in folders:
        while folder and folder not in wanted:
            wanted.add(folder)
            folder = os.path.dirname(folder)
    root.mkdir(parents=True, exist_ok=True)
    _clear(f"{root}/", "", wanted, kept_files)
    for folder in sorted(wanted):
        os.mkdir(f"{root}/{folder}")


def _clear(root: str, prefix: str, wanted: set[str], kept_files: Set[str]) -> None:
    """Takes the folders that it finds out of `wanted`, and removes all else."""
    with os.scandir(root + prefix) as listing:
        entries = list(listing)
    for entry in entries:
        name = prefix + entry.name
        if not entry.is_dir(follow_symlinks=False):
            if name not in kept_files:
                os.unlink(entry.path)
            continue
        keep = name in wanted
        wanted.discard(name)
        _clear(root, f"{name}/", wanted, kept_files)
        if not keep:
            os.rmdir(entry.path)
