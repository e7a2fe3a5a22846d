"""The files that a compile can reach from its main source, by following includes."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache

from farm.action import File, Inputs
from farm.cann.includes import Form, Include, find_includes
from farm.cann.places import Place, path_within
from farm.errors import InputError
from farm.snapshot import Snapshot


@dataclass(frozen=True)
class SearchPath:
    # Searched in this order, so the first match hides the others.
    ordered: tuple[Place, ...]
    # From the script's options. They depend on the SOC and their order is unsure, so every match counts.
    unordered: tuple[Place, ...]


class Headers:
    """What is known of the source files. Each is looked for, snapshotted and scanned once."""

    def __init__(self, snapshot: Snapshot, host_folders: Iterable[str]) -> None:
        self._snapshot = snapshot
        self._host_folders = tuple(host_folders)
        self.find = cache(Place.file)
        self.file = cache(self._file)
        self.includes = cache(self._includes)

    def on_every_host(self, path: str) -> bool:
        """Whether an absolute path is the toolkit's or the system's, which workers have too."""
        return any(path_within(path, folder) for folder in self._host_folders)

    def resolve(self, include: Include, beside: Place, search: SearchPath) -> list[Place]:
        name = include.name
        if name.startswith("/"):
            return []
        near = self.find(beside, name) if include.form is not Form.ANGLED else None
        if near and include.form is Form.QUOTED:
            return [near]
        ordered = [found for folder in search.ordered if (found := self.find(folder, name))]
        others = [found for folder in search.unordered if (found := self.find(folder, name))]
        if include.form is Form.QUOTED:
            return ordered[:1] + others
        return ordered + others + ([near] if near else [])

    def _file(self, host: str) -> File:
        return File(digest=self._snapshot.add_file(host).digest)

    def _includes(self, host: str) -> list[Include]:
        includes = find_includes(self._snapshot.read(self.file(host).digest))
        for _, name in includes:
            if name.startswith("/") and os.path.isfile(name) and not self.on_every_host(name):
                raise InputError(
                    f"{host} includes {name} by its absolute path, which a worker cannot follow. "
                    "Include it by a relative path, or through an -I option."
                )
        return includes


class Closure:
    """The inputs of one operator, as they are gathered."""

    def __init__(self, headers: Headers) -> None:
        self._headers = headers
        self._files: dict[str, File] = {}
        self._folders: set[str] = set()
        self.has_computed_include = False

    def add_folder(self, folder: Place) -> None:
        self._folders.update((folder.inside, *folder.passed))

    def add_file(self, place: Place) -> None:
        file = self._headers.file(place.host)
        if self._files.setdefault(place.inside, file).digest != file.digest:
            raise InputError(
                f"{place.inside} names two different files, as an include leaves a symlinked folder by '..'. "
                f"Include {place.host} by a path that does not."
            )
        self._folders.update(place.passed)

    def add_reachable(self, starts: Iterable[Place], search: SearchPath) -> None:
        for folder in search.ordered + search.unordered:
            self.add_folder(folder)
        waiting, seen = list(starts), set()
        while waiting:
            place = waiting.pop()
            self.add_file(place)
            if (place.inside, place.host) not in seen:
                seen.add((place.inside, place.host))
                waiting += self._included_by(place, search)

    def add_whole(self, folders: Iterable[Place], search: SearchPath) -> None:
        files = []
        for place in (place for folder in folders for place in folder.walk()):
            if os.path.isdir(place.host):
                self.add_folder(place)
            else:
                files.append(place)
        self.add_reachable(files, search)

    def inputs(self) -> Inputs:
        implied = {""}
        for path in (*self._files, *self._folders):
            while (path := path.rpartition("/")[0]) not in implied:
                implied.add(path)
        return Inputs(files=dict(sorted(self._files.items())), folders=tuple(sorted(self._folders - implied)))

    def _included_by(self, place: Place, search: SearchPath) -> Iterator[Place]:
        beside = place.parent
        for include in self._headers.includes(place.host):
            if include.form is Form.COMPUTED:
                self.has_computed_include = True
            else:
                yield from self._headers.resolve(include, beside, search)
