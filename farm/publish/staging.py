"""Swaps files in a folder by renaming, and makes sure that no other file is lost with the old ones.

Each change has a folder of its own in `.farm/staging`, with these parts:

new/        what will come, at its path in the folder
aside/      what has been moved out of the way, at its former path
replaced    the paths in aside/ that may be deleted. All else there goes back, even after a kill.
            If another file has taken its name, it gets a suffix
"""

import contextlib
import os
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path

from farm.publish.contents import Digests, files_in
from farm.publish.manifest import RECORDS
from farm.system.removal import remove_tree

STAGING = f"{RECORDS}/staging"


class Staging:
    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._own = folder, folder / STAGING / name
        self.new, self.aside = self._own / "new", self._own / "aside"

    def swap(self, going: Iterable[str], replaced: Iterable[str], coming: Iterable[str]) -> None:
        """Moves paths in the order given. All that needs room on the disk comes before the first move."""
        moves = [(self._folder / path, self.aside / path) for path in going]
        moves = [move for move in moves if os.path.lexists(move[0])]
        if moves:
            self._own.mkdir(parents=True, exist_ok=True)
            (self._own / "replaced").write_bytes(b"\0".join(map(os.fsencode, replaced)))
        moves += [(self.new / path, self._folder / path) for path in coming]
        for parent in {target.parent for _, target in moves}:
            parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as undo:
            for source, target in moves:
                source.rename(target)
                undo.callback(target.rename, source)
            undo.pop_all()

    def close(self) -> None:
        replaced: set[str] = set()
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            replaced = set(map(os.fsdecode, (self._own / "replaced").read_bytes().split(b"\0")))
        for path in set(files_in(self.aside, "")) - replaced:
            file, former = self.aside / path, self._folder / path
            if os.path.lexists(former):
                if path.startswith(f"{RECORDS}/") or Digests(self.aside).of(path) == Digests(self._folder).of(
                    path
                ):
                    continue
                former = former.with_name(f"{former.name}.{self._own.name}")
            former.parent.mkdir(parents=True, exist_ok=True)
            file.rename(former)
        remove_tree(self._own)


@contextlib.contextmanager
def staging_in(folder: Path) -> Iterator[Staging]:
    with contextlib.closing(Staging(folder, secrets.token_hex(4))) as staging:
        yield staging


def clear_staging(folder: Path) -> None:
    """Ends the changes that were cut short. Nobody may be writing to the folder."""
    with contextlib.suppress(FileNotFoundError):
        for name in os.listdir(folder / STAGING):
            Staging(folder, name).close()
        with contextlib.suppress(OSError):
            (folder / STAGING).rmdir()
