"""Finds the files under a folder that a pattern names. A job's inputs and outputs follow the same rules."""

import contextlib
import graphlib
import math
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from glob import has_magic
from pathlib import Path
from typing import NamedTuple

Identity = tuple[int, int]


class _Pattern(NamedTuple):
    """A pattern, and how much of it a path may have used up. That is a set, so that nothing backtracks."""

    parts: tuple[str, ...]
    positions: frozenset[int]

    @staticmethod
    def of(text: str, *, whole_folders: bool) -> "_Pattern":
        parts = tuple(text.split("/"))
        # "a/**" names what is in a folder, never a file called "a".
        parts += (("*",) if parts[-1] == "**" else ()) + (("**",) if whole_folders else ())
        return _Pattern(parts, frozenset())._at({0})

    @property
    def is_matched(self) -> bool:
        return len(self.parts) in self.positions

    @property
    def next_parts(self) -> list[str]:
        return [self.parts[at] for at in self.positions if at < len(self.parts)]

    def after(self, name: str) -> "_Pattern":
        parts = self.parts
        matching = (at for at in self.positions if at < len(parts) and fnmatchcase(name, parts[at]))
        return self._at({at if parts[at] == "**" else at + 1 for at in matching})

    def _at(self, positions: set[int]) -> "_Pattern":
        for at, part in enumerate(self.parts):
            if part == "**" and at in positions:
                positions.add(at + 1)
        return _Pattern(self.parts, frozenset(positions))


@dataclass(eq=False)
class _Folder:
    """A folder at one point of the patterns. However many paths lead to it, it is searched once."""

    path: str
    identity: Identity
    wanted: _Pattern
    excluded: tuple[_Pattern, ...]
    parent: "_Folder | None"
    files: list[str] = field(default_factory=list)
    folders: list[tuple[os.DirEntry[str], "_Folder"]] = field(default_factory=list)

    def lies_within(self, identity: Identity) -> bool:
        folder: _Folder | None = self
        while folder and folder.identity != identity:
            folder = folder.parent
        return folder is not None


class Finder:
    """`*`, `?` and `[ab]` match within a name, hidden or not, and `**` matches any number of names.

    Links are followed, except back to a folder that led to them. Among folders that link to each other,
    a path follows one link, and further ones only to folders that nothing else leads to.
    """

    def __init__(self, root: Path, leave_out: Callable[[os.DirEntry[str]], bool] = lambda _: False) -> None:
        self._root = root
        self._leave_out = leave_out
        self._listings: dict[Identity, dict[str, os.DirEntry[str]]] = {}

    def files(
        self,
        pattern: str,
        *,
        whole_folders: bool = True,
        exclude: Sequence[str] = (),
        limit: float = math.inf,
    ) -> list[str]:
        """Relative paths, sorted, and one more than `limit` if there are more.

        With `whole_folders`, a folder that matches brings all that is in it.
        """
        excluded = tuple(_Pattern.of(text, whole_folders=True) for text in exclude)
        wanted = _Pattern.of(pattern, whole_folders=whole_folders)
        found = []
        for path in _paths(
            self._search(_Folder("", _identity(self._root.stat()), wanted, excluded, None), limit)
        ):
            found.append(path)
            if len(found) > limit:
                break
        return sorted(found)

    def _search(self, top: _Folder, limit: float) -> list[_Folder]:
        known = {(top.identity, top.wanted, top.excluded): top}
        pending, count = deque([top]), 0
        while pending and count <= limit:
            folder = pending.popleft()
            for entry in self._candidates(folder):
                wanted = folder.wanted.after(entry.name)
                excluded = tuple(pattern.after(entry.name) for pattern in folder.excluded)
                if not wanted.positions or any(pattern.is_matched for pattern in excluded):
                    continue
                if not entry.is_dir():
                    folder.files += [entry.name] * wanted.is_matched
                elif not folder.lies_within(identity := _identity(entry.stat())):
                    if (key := (identity, wanted, excluded)) not in known:
                        known[key] = _Folder(f"{folder.path}{entry.name}/", *key, folder)
                        pending.append(known[key])
                    folder.folders.append((entry, known[key]))
            count += len(folder.files)
        return list(known.values())

    def _candidates(self, folder: _Folder) -> list[os.DirEntry[str]]:
        if not (parts := folder.wanted.next_parts):
            return []
        if folder.identity not in self._listings:
            with os.scandir(self._root / folder.path) as entries:
                usable = {e.name: e for e in entries if _is_plain(e) and not self._leave_out(e)}
            self._listings[folder.identity] = dict(sorted(usable.items()))
        listing = self._listings[folder.identity]
        if any(map(has_magic, parts)):
            return list(listing.values())
        return [listing[name] for name in sorted(set(parts)) if name in listing]


def _paths(folders: Sequence[_Folder]) -> Iterator[str]:
    has_files = _which_lead_to_files(folders)
    pending, entered = deque([("", folders[0], False)]), {folders[0]}
    while pending:
        path, folder, has_looped = pending.popleft()
        yield from (path + name for name in folder.files)
        for entry, inner in folder.folders:
            loops = inner not in has_files and entry.is_symlink()
            if has_files.get(inner, True) and not (loops and has_looped and inner in entered):
                entered.add(inner)
                # Where there is no loop it goes deep first, so that the files which end a search come soon.
                add = pending.appendleft if inner in has_files else pending.append
                add((f"{path}{entry.name}/", inner, has_looped or loops))


def _which_lead_to_files(folders: Sequence[_Folder]) -> dict[_Folder, bool]:
    """Those that lead into a loop of links are left out."""
    order = graphlib.TopologicalSorter({one: [inner for _, inner in one.folders] for one in folders})
    with contextlib.suppress(graphlib.CycleError):
        order.prepare()
    has_files: dict[_Folder, bool] = {}
    while ready := order.get_ready():
        for folder in ready:
            has_files[folder] = bool(folder.files) or any(has_files[inner] for _, inner in folder.folders)
        order.done(*ready)
    return has_files


def _is_plain(entry: os.DirEntry[str]) -> bool:
    """Neither a socket, a pipe, nor a link that leads nowhere."""
    with contextlib.suppress(OSError):
        return entry.is_file() or entry.is_dir()
    return False


def _identity(status: os.stat_result) -> Identity:
    return status.st_dev, status.st_ino
