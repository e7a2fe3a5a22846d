"""The folders of runs, each with a sandbox in it. A compile's is used again by the next compile.

Making and removing the dozen folders that all compiles share costs more than the rest of a sandbox.
"""

import itertools
import os
from collections.abc import Set
from pathlib import Path

from farm.files import remove_tree


class RunFolders:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._numbers = itertools.count(1)
        self._spare: list[Path] = []

    def new(self) -> Path:
        return self._scratch / str(next(self._numbers))

    def spare(self) -> Path:
        """It may hold an earlier compile's files, which `arrange` removes."""
        try:
            return self._spare.pop()
        except IndexError:
            return self.new()

    def release(self, folder: Path, *, reusable: bool) -> None:
        if reusable:
            self._spare.append(folder)
        else:
            remove_tree(folder)


def arrange(root: Path, folders: Set[str] = frozenset()) -> None:
    """Leaves `root` holding just these folders and their parents, with no file in any."""
    wanted = set()
    for folder in folders:
        while folder and folder not in wanted:
            wanted.add(folder)
            folder = os.path.dirname(folder)
    root.mkdir(parents=True, exist_ok=True)
    _clear(f"{root}/", "", wanted)
    for folder in sorted(wanted):
        os.mkdir(f"{root}/{folder}")


def _clear(root: str, prefix: str, wanted: set[str]) -> None:
    """Takes the folders that it finds out of `wanted`, and removes all else."""
    with os.scandir(root + prefix) as listing:
        entries = list(listing)
    for entry in entries:
        name = prefix + entry.name
        if not entry.is_dir(follow_symlinks=False):
            os.unlink(entry.path)
            continue
        keep = name in wanted
        wanted.discard(name)
        _clear(root, f"{name}/", wanted)
        if not keep:
            os.rmdir(entry.path)
