"""Finds the files under a folder that a pattern names. A job's inputs and outputs follow the same rules."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from glob import has_magic
from pathlib import Path


class Finder:
    """`*`, `?` and `[ab]` match within a name, hidden or not, and `**` matches any number of names.

    Links are followed, except back to a folder that led to them. Each folder is listed once.
    """

    def __init__(self, root: Path, leave_out: Callable[[os.DirEntry[str]], bool] = lambda _: False) -> None:
        self._root = root
        self._leave_out = leave_out
        self._listings: dict[str, dict[str, os.DirEntry[str]]] = {}

    def files(self, pattern: str, *, whole_folders: bool = True) -> Iterator[str]:
        """Relative paths. With `whole_folders`, a folder that matches brings all that is in it."""
        parts = pattern.split("/")
        # "a/**" names what is in a folder, never a file called "a".
        parts += (["*"] if parts[-1] == "**" else []) + (["**"] if whole_folders else [])
        pending = [("", _with_skips(parts, {0}), {_identity(self._root.stat())})]
        while pending:
            folder, positions, trail = pending.pop()
            for entry in self._candidates(folder, [parts[at] for at in positions if at < len(parts)]):
                reached = _advance(parts, positions, entry.name)
                if not entry.is_dir():
                    if len(parts) in reached:
                        yield folder + entry.name
                elif reached and (identity := _identity(entry.stat())) not in trail:
                    pending.append((f"{folder}{entry.name}/", reached, trail | {identity}))

    def _candidates(self, folder: str, parts: Sequence[str]) -> list[os.DirEntry[str]]:
        if not parts:
            return []
        if folder not in self._listings:
            with os.scandir(self._root / folder) as entries:
                self._listings[folder] = {
                    e.name: e for e in entries if _is_plain(e) and not self._leave_out(e)
                }
        listing = self._listings[folder]
        if any(map(has_magic, parts)):
            return list(listing.values())
        return [listing[name] for name in set(parts) if name in listing]


def _advance(parts: Sequence[str], positions: set[int], name: str) -> set[int]:
    """How much of the pattern may be used up after one more name. A set, so that nothing backtracks."""
    matching = (at for at in positions if at < len(parts) and fnmatchcase(name, parts[at]))
    return _with_skips(parts, {at if parts[at] == "**" else at + 1 for at in matching})


def _with_skips(parts: Sequence[str], positions: set[int]) -> set[int]:
    for at, part in enumerate(parts):
        if part == "**" and at in positions:
            positions.add(at + 1)
    return positions


def _is_plain(entry: os.DirEntry[str]) -> bool:
    """Neither a socket, a pipe, nor a link that leads nowhere."""
    with contextlib.suppress(OSError):
        return entry.is_file() or entry.is_dir()
    return False


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino
