"""Writes the store's blobs out as a folder, which is staged first so that it is never seen half written."""

import contextlib
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path, PurePosixPath

from farm.action import File
from farm.store.store import Store
from farm.system.content import write_content
from farm.system.files import digest_of_file
from farm.system.interruption import uninterrupted
from farm.system.removal import remove_tree


class Checkout:
    """What one folder should hold. With `with_modes`, the executable bit is written and compared too."""

    def __init__(self, files: Mapping[str, File], folders: Collection[str] = (), *, with_modes: bool) -> None:
        parents = {str(parent) for path in files if "/" in path for parent in PurePosixPath(path).parents}
        self._files, self._folders, self._with_modes = files, {*folders, *parents} - {"."}, with_modes

    def is_at(self, place: Path) -> bool:
        try:
            has_names = set(_names_in(str(place))) == self._files.keys() | self._folders
        except OSError:
            return False
        return has_names and all(self._is(f"{place}/{name}", file) for name, file in self._files.items())

    def stage(self, store: Store, staging: Path) -> Path:
        """All that can run out of disk happens here, before anything is replaced."""
        staged = staging / "new"
        remove_tree(staged)
        for folder in (".", *self._folders):
            (staged / folder).mkdir(parents=True, exist_ok=True)
        contents = store.blobs([file.digest for file in self._files.values()])
        for (name, file), content in zip(self._files.items(), contents, strict=True):
            write_content(path := staged / name, content)
            if file.executable and self._with_modes:
                mode = path.stat().st_mode
                path.chmod(mode | (mode & 0o444) >> 2)
        return staged

    def _is(self, path: str, file: File) -> bool:
        return has_contents(path, file) and (
            not self._with_modes or bool(os.stat(path).st_mode & 0o100) == file.executable
        )


def swap_in(staged: Path, place: Path, staging: Path) -> None:
    with uninterrupted(), _set_aside(place, staging):
        place.parent.mkdir(parents=True, exist_ok=True)
        staged.rename(place)


def remove_at_once(place: Path, staging: Path) -> None:
    with _set_aside(place, staging):
        pass


def has_contents(path: Path | str, file: File) -> bool:
    try:
        return digest_of_file(path) == file.digest
    except OSError:
        return False


@contextlib.contextmanager
def _set_aside(place: Path, staging: Path) -> Iterator[None]:
    """A rename is one step, where deleting is many. So the deleting comes afterwards."""
    old = staging / "old"
    with contextlib.suppress(FileNotFoundError):
        place.rename(old)
    yield
    remove_tree(old)


def _names_in(folder: str, prefix: str = "") -> Iterator[str]:
    for entry in list(os.scandir(folder)):
        yield prefix + entry.name
        if entry.is_dir(follow_symlinks=False):
            yield from _names_in(entry.path, f"{prefix}{entry.name}/")
