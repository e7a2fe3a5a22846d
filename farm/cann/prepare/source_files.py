"""A repository's files, with what has been learnt from each. A file is read again only if it has changed."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from farm.cann.prepare.repository import Listing, dependency, is_unused, list_files
from farm.cann.tree import Tree
from farm.system.files import Stamp, is_settled, modified_at, read_file, stamp, write_atomically

# Raise it when a parser's answers change.
MEMO_VERSION = 1
MEMOS_KEPT = 20
# Its name is its key in the memo.
Parser = Callable[[bytes], list[str]]


def digest(data: bytes) -> list[str]:
    return [hashlib.sha256(data).hexdigest()]


class SourceFiles:
    """Paths start at the tree's root. A missing file reads as empty."""

    def __init__(self, tree: Tree, memo_folder: Path) -> None:
        self.tree, self._root, self._memo_folder = tree, str(tree.root), memo_folder
        self._memo_file = memo_folder / f"{digest(os.fsencode(tree.root))[0][:16]}.v{MEMO_VERSION}.json"
        self._stamps: dict[str, Stamp] = {}
        self._has_learnt = False

    def again(self, tree: Tree) -> "SourceFiles":
        """A new look, with what this one has learnt."""
        files = SourceFiles(tree, self._memo_folder)
        files._memo = {path: known for path, known in self._memo.items() if known["is_settled"]}
        return files

    @cached_property
    def listing(self) -> Listing:
        return list_files(self.tree)

    def stamp(self, path: str) -> Stamp:
        """As it was when it was first asked for."""
        if path not in self._stamps:
            self._stamps[path] = stamp(f"{self._root}/{path}")
        return self._stamps[path]

    def digest_all(self) -> None:
        for path in self.listing.files:
            self.digest(path)

    def is_file(self, path: str) -> bool:
        return os.path.isfile(f"{self._root}/{path}")

    def is_in_dependency(self, path: str) -> bool:
        """Whether it belongs to another repository, such as opbase."""
        return path.startswith(self._dependencies)

    def text(self, path: str) -> bytes:
        with contextlib.suppress(OSError):
            # Reading a named pipe would never end.
            return read_file(f"{self._root}/{path}") if self.is_file(path) else b""
        return b""

    def digest(self, path: str) -> str:
        """It is empty for a missing file."""
        return self.parsed(path, digest)[0] if self.stamp(path) else ""

    def parsed(self, path: str, parser: Parser) -> list[str]:
        mark = list(self.stamp(path) or ())
        known = self._memo.get(path)
        if not known or known["stamp"] != mark:
            known = self._memo[path] = {"stamp": mark, "is_settled": is_settled(self.stamp(path))}
        if parser.__name__ not in known:
            known[parser.__name__], self._has_learnt = parser(self.text(path)), True
        found: list[str] = known[parser.__name__]
        return found

    def links_behind(self, path: str) -> list[str]:
        """For a file that is reached through links: each of those, and the file at their end."""
        if path not in self.listing.linked:
            return []
        return [os.path.relpath(one, self._root) for one in links_from(f"{self._root}/{path}")]

    def save_memo(self) -> None:
        """Without it, the next command is only slower."""
        if not self._has_learnt:
            return
        self._has_learnt, listed = False, set(self.listing.files)
        kept = {path: known for path, known in self._memo.items() if known["is_settled"] and path in listed}
        with contextlib.suppress(OSError):
            write_atomically(self._memo_file, json.dumps(kept, separators=(",", ":")).encode())
            for old in sorted(self._memo_file.parent.glob("*.json"), key=modified_at)[:-MEMOS_KEPT]:
                old.unlink()

    @cached_property
    def _dependencies(self) -> tuple[str, ...]:
        homes = filter(None, (dependency(self.tree, name) for name in ("opbase", "ops-tensor")))
        return ("third_party/", *(f"{os.path.relpath(home, self._root)}/" for home in homes))

    @cached_property
    def _memo(self) -> dict[str, dict[str, Any]]:
        with contextlib.suppress(OSError, ValueError):
            return dict(json.loads(self._memo_file.read_bytes()))
        return {}


class EarlierFiles(SourceFiles):
    """The same files before some of them changed or were deleted."""

    def __init__(self, now: SourceFiles, earlier: Mapping[str, Callable[[], bytes]]) -> None:
        """`earlier` gives the text that each of those had."""
        self.tree, self._root, self._stamps = now.tree, now._root, now._stamps
        self._now, self._earlier = now, {path: cache(text) for path, text in earlier.items()}

    @cached_property
    def listing(self) -> Listing:
        used = (path for path in self._earlier if not is_unused(self.tree, path))
        return Listing(list({*self._now.listing.files, *used}), self._now.listing.linked)

    def is_file(self, path: str) -> bool:
        return path in self._earlier or self._now.is_file(path)

    def text(self, path: str) -> bytes:
        return self._earlier[path]() if path in self._earlier else self._now.text(path)

    def parsed(self, path: str, parser: Parser) -> list[str]:
        return parser(self.text(path)) if path in self._earlier else self._now.parsed(path, parser)


def links_from(path: str) -> Iterator[str]:
    """A path, each link that it leads through, and the file at its end."""
    seen = set()
    while path not in seen:
        seen.add(path)
        yield from (path, os.path.realpath(path))
        if os.path.islink(path):
            path = os.path.normpath(os.path.join(os.path.realpath(os.path.dirname(path)), os.readlink(path)))
