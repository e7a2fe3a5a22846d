"""Writes the store's blobs out as a folder, which is staged first and so changes whole or not at all."""

import contextlib
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path, PurePosixPath

from farm.action import File, digest_of
from farm.store.store import Store
from farm.system.files import read_file, remove_tree


class Checkout:
    """What one folder should hold. With `with_modes`, executable files are so there too."""

    def __init__(self, files: Mapping[str, File], folders: Collection[str] = (), *, with_modes: bool) -> None:
        parents = {str(parent) for path in files if "/" in path for parent in PurePosixPath(path).parents}
        self._files, self._folders, self._with_modes = files, {*folders, *parents} - {"."}, with_modes

    def is_at(self, place: Path) -> bool:
        return (
            place.is_dir()
            and set(_names_in(str(place))) == self._files.keys() | self._folders
            and all(self._is(f"{place}/{name}", file) for name, file in self._files.items())
        )

    def stage(self, store: Store, staging: Path) -> Path:
        """All that can run out of disk happens here, before anything is replaced."""
        staged = staging / "new"
        remove_tree(staged)
        for folder in (".", *self._folders):
            (staged / folder).mkdir(parents=True, exist_ok=True)
        contents = store.get_blobs([file.digest for file in self._files.values()])
        for (name, file), data in zip(self._files.items(), contents, strict=True):
            (path := staged / name).write_bytes(data)
            if file.executable and self._with_modes:
                mode = path.stat().st_mode
                path.chmod(mode | (mode & 0o444) >> 2)
        return staged

    def _is(self, path: str, file: File) -> bool:
        return has_contents(path, file) and (
            not self._with_modes or bool(os.stat(path).st_mode & 0o100) == file.executable
        )


def swap_in(staged: Path | None, place: Path, staging: Path) -> None:
    """Takes away what is at `place` in one step, and puts the staged folder there if there is one."""
    old = staging / "old"
    with contextlib.suppress(FileNotFoundError):
        place.rename(old)
    if staged:
        place.parent.mkdir(parents=True, exist_ok=True)
        staged.rename(place)
    if old.is_dir() and not old.is_symlink():
        remove_tree(old)
    else:
        old.unlink(missing_ok=True)


def has_contents(path: Path | str, file: File) -> bool:
    try:
        return digest_of(read_file(path)) == file.digest
    except OSError:
        return False


def _names_in(folder: str, prefix: str = "") -> Iterator[str]:
    for entry in list(os.scandir(folder)):
        yield prefix + entry.name
        if entry.is_dir(follow_symlinks=False):
            yield from _names_in(entry.path, f"{prefix}{entry.name}/")
