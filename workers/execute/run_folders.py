"""The folders in a worker's scratch folder in which steps run, each with a sandbox in it."""

import contextlib
import itertools
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from farm.system.files import FileStamp, Stamp
from farm.system.process import BLOCK_BYTES, Watch
from farm.system.removal import remove_tree


class Room(NamedTuple):
    """A disk runs out of either."""

    bytes: int
    files: int


class Copy(NamedTuple):
    """An input as it was put into a sandbox."""

    digest: str
    # All of its paths, if it has several.
    names: tuple[str, ...]
    stamp: Stamp


@dataclass(eq=False)
class RunFolder:
    path: Path
    # By path within the sandbox.
    copies: dict[str, Copy] = field(default_factory=dict)
    # Those of the programs that run in it.
    watches: set[Watch] = field(default_factory=set)
    # What its programs had written when they were stopped for filling the disk.
    when_stopped: Room | None = None

    @property
    def sandbox(self) -> Path:
        return self.path / "sandbox"

    @property
    def private(self) -> Path:
        """It holds HOME and TMPDIR."""
        return self.path / "private"

    def written(self) -> Room:
        inputs = {copy.stamp for copy in list(self.copies.values())}
        total, files, pending = 0, -len(inputs), [str(self.path)]
        while pending:
            with contextlib.suppress(OSError):
                for entry in list(os.scandir(pending.pop())):
                    with contextlib.suppress(OSError):
                        status = entry.stat(follow_symlinks=False)
                        total += 0 if FileStamp.of(status) in inputs else status.st_blocks * BLOCK_BYTES
                        files += 1
                        pending += [entry.path] if entry.is_dir(follow_symlinks=False) else []
        return Room(total, files)


class RunFolders:
    """A compile's folder is used again by the next compile.

    Making the dozen folders that all compiles share, and copying the tiling library, costs more than the
    rest of a sandbox.
    """

    def __init__(self, scratch: Path) -> None:
        self.in_use: set[RunFolder] = set()
        self._scratch = scratch
        self._numbers = itertools.count(1)
        self._spare: list[RunFolder] = []

    def new(self) -> RunFolder:
        self.in_use.add(folder := RunFolder(self._scratch / str(next(self._numbers))))
        return folder

    def spare(self) -> RunFolder:
        """It may hold an earlier compile's files, which filling its sandbox removes or checks."""
        try:
            self.in_use.add(folder := self._spare.pop())
        except IndexError:
            return self.new()
        return folder

    def release(self, folder: RunFolder, *, reusable: bool) -> None:
        if reusable and not folder.when_stopped:
            self.in_use.discard(folder)
            # A new record, so that a late verdict on the last step cannot stop the next.
            self._spare.append(RunFolder(folder.path, folder.copies))
        else:
            remove_tree(folder.path)
            self.in_use.discard(folder)

    def remove_spares(self) -> None:
        for _ in range(len(self._spare)):
            self.release(self.spare(), reusable=False)
