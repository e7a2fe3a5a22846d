"""Where a file lies on this host, and where its copy lies in a sandbox, which has no symlinks."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Place(NamedTuple):
    inside: str
    host: str
    # Folders that the way here entered and left by "..". The way exists only if they do.
    passed: tuple[str, ...] = ()

    @property
    def parent(self) -> "Place":
        return Place(self.inside.rpartition("/")[0], self.host.rpartition("/")[0])

    def follow(self, path: str) -> "Place | None":
        """The place at a relative path from here, or None if the way is broken or leaves the sandbox."""
        parts = self.inside.split("/") if self.inside else []
        host, passed = self.host, list(self.passed)
        for step in path.split("/"):
            if step == "..":
                if not parts or not os.path.isdir(host):
                    return None
                passed.append("/".join(parts))
                parts.pop()
                host = os.path.dirname(os.path.realpath(host) if os.path.islink(host) else host)
            elif step not in ("", "."):
                parts.append(step)
                host = f"{host}/{step}"
        return Place("/".join(parts), host, tuple(passed))

    def file(self, path: str) -> "Place | None":
        host = f"{self.host}/{path}"
        # Most look-ups miss, and `access` misses without the cost of an exception.
        found = "\0" not in host and os.access(host, os.F_OK) and os.path.isfile(host)
        return self.follow(path) if found else None

    def folder(self, path: str) -> "Place | None":
        return self.follow(path) if os.path.isdir(f"{self.host}/{path}") else None

    def walk(self, above: frozenset[str] = frozenset()) -> Iterator["Place"]:
        """This folder, and the files and folders below it."""
        real = os.path.realpath(self.host)
        if real in above or not os.path.isdir(real):
            return
        yield self
        for name in sorted(os.listdir(real)):
            child = Place(f"{self.inside}/{name}".lstrip("/"), f"{self.host}/{name}")
            if os.path.isfile(child.host):
                yield child
            elif name not in ("__pycache__", ".git"):
                yield from child.walk(above | {real})


def entrance(path: Path | str, folder: Path | str) -> tuple[str, str] | None:
    """How an absolute path enters a folder, under any of its names.

    Gives the path's shortest prefix that is in the folder, and where that prefix lies relative to it.
    """
    spelled, real_folder = str(path), Path(os.path.realpath(folder))
    ends = [at for at, character in enumerate(spelled + "/") if character == "/" and at]
    for end in ends:
        real = Path(os.path.realpath(spelled[:end]))
        if real.is_relative_to(real_folder):
            inner = str(real.relative_to(real_folder))
            if os.path.normpath(inner + spelled[end:]).split("/")[0] != "..":
                return spelled[:end], inner
    return None


def path_within(path: Path | str, folder: Path | str) -> str | None:
    """A path relative to a folder that it lies in, else None."""
    spelled = os.path.abspath(path)
    if spelled.startswith(f"{folder}/"):
        return spelled.removeprefix(f"{folder}/")
    way = entrance(spelled, folder)
    return way and os.path.normpath(way[1] + spelled.removeprefix(way[0]))
