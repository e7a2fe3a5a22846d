"""The objects that the host compiler has left in a tree, and what it read for each."""

import contextlib
import os
import re
from collections.abc import Iterator
from functools import cache, cached_property, partial

from farm.cann.tree import Tree
from farm.system.files import modified_at, read_file, write_atomically

# These hold kernels, and other projects' builds.
_NOT_HOST_CODE = {"tbe", "binary", "simulated", "_deps", "third_party"}
_PATH = re.compile(rb"(?:\\ |[^\s\\:])+")
_CLIMBING_PATH = re.compile(rb"(?<!\S)\S*/\.\./\S*")


class HostObjects:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._from_root = cache(self._find_from_root)

    @cached_property
    def times(self) -> dict[str, int]:
        """When each object was written, by its full path."""
        return {path: modified_at(path) for path in self._files if path.endswith(".o")}

    def read_for(self, path: str) -> list[str]:
        """What an object's dependency file lists, the source first. Paths start at the tree's root."""
        return self._paths_in(f"{path}.d")[1:]

    def correct_dependency_files(self) -> None:
        """cmake folds `..` even after a link, misses that header, and compiles its source each time."""
        for path in self.times:
            correct = partial(_without_misread_climb, path.partition("/CMakeFiles/")[0])
            with contextlib.suppress(OSError):
                text = read_file(f"{path}.d")
                if (corrected := _CLIMBING_PATH.sub(correct, text)) != text:
                    write_atomically(f"{path}.d", corrected)

    def ever_read(self) -> set[str]:
        """Also the sources that cmake has listed, since a compiler need not write dependency files."""
        rules = (path for path in self._files if re.search(r"/ophost[^/]*\.dir/build\.make$", path))
        return set().union(*map(self.read_for, self.times), *map(self._paths_in, rules))

    def _paths_in(self, file: str) -> list[str]:
        # ccache makes them relative to the folder in which the compiler runs.
        folder = file.partition("/CMakeFiles/")[0]
        with contextlib.suppress(OSError):
            words = _PATH.findall(read_file(file))
            return [self._from_root("" if word.startswith(b"/") else folder, word) for word in words]
        return []

    def _find_from_root(self, folder: str, word: bytes) -> str:
        return os.path.relpath(os.path.join(folder, os.fsdecode(word).replace("\\ ", " ")), self._tree.root)

    @cached_property
    def _files(self) -> list[str]:
        return list(self._in_cmake_files())

    def _in_cmake_files(self) -> Iterator[str]:
        for folder, children, names in os.walk(build := str(self._tree.build)):
            if folder == build:
                children[:] = set(children) - _NOT_HOST_CODE
            if "/CMakeFiles/" in folder.removeprefix(build) and ".dir" in folder:
                yield from (f"{folder}/{name}" for name in names)


def _without_misread_climb(folder: str, found: re.Match[bytes]) -> bytes:
    path = os.path.join(os.fsencode(folder), found[0])
    is_misread = not os.path.exists(os.path.normpath(path)) and os.path.exists(path)
    return os.path.realpath(path).replace(b" ", b"\\ ") if is_misread else found[0]
