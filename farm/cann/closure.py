"""The files that a compile can reach from its main source, by following includes."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache

from farm.action import File, Inputs
from farm.cann.includes import Form, Include, find_includes, possible_names
from farm.cann.places import Place, path_within
from farm.errors import InputError
from farm.files import is_utf8, same_files
from farm.snapshot import Snapshot

# Their order differs between projects, compilers and SOCs, so a match in any of them counts.
SearchFolders = tuple[Place, ...]


class Headers:
    """What is known of the source files. Each is looked for, snapshotted and scanned once."""

    def __init__(self, snapshot: Snapshot, host_folders: Iterable[str]) -> None:
        self._snapshot = snapshot
        self._host_folders = tuple(host_folders)
        self._find = cache(_find)
        self.file = cache(self._file)
        self.includes = cache(lambda host: find_includes(self._read(host)))
        self.possible_names = cache(lambda host: possible_names(self._read(host)))

    def on_every_host(self, path: str) -> bool:
        """Whether an absolute path is the toolkit's, which workers have too."""
        return any(path_within(path, folder) for folder in self._host_folders)

    def resolve(self, include: Include, includer: Place, search: SearchFolders) -> list[Place]:
        form, name = include
        try:
            if name.startswith("/"):
                if os.path.isfile(name) and not self.on_every_host(name):
                    raise _OutOfReach(f"{name} by its absolute path")
                return []
            near = self._find(includer.parent, name) if form is not Form.ANGLED else None
            if near and form is Form.QUOTED:
                return [near]
            return list(filter(None, [near, *(self._find(folder, name) for folder in search)]))
        except _OutOfReach as what:
            raise InputError(
                f"{includer.host} names {what}, which a worker cannot follow. Name it by a relative path "
                "within the tree, or through an -I option and the setting `extra_inputs`."
            ) from None

    def _file(self, host: str) -> File:
        return File(digest=self._snapshot.add_file(host).digest)

    def _read(self, host: str) -> bytes:
        return self._snapshot.read(self.file(host).digest)


class _OutOfReach(Exception):
    """A file that exists here, and can be in no sandbox."""


def _find(folder: Place, name: str) -> Place | None:
    found = folder.file(name)
    if not found and ".." in name and os.path.isfile(path := f"{folder.host}/{name}"):
        raise _OutOfReach(f"{os.path.realpath(path)} by a path that climbs out of the tree")
    return found


class Closure:
    """The inputs of one operator, as they are gathered."""

    def __init__(self, headers: Headers) -> None:
        self._headers = headers
        self._files: dict[str, File] = {}
        self._hosts: dict[str, str] = {}
        self._folders: set[str] = set()
        # The files in which a macro gives the name of a file.
        self.computing: set[Place] = set()

    def add_folder(self, folder: Place) -> None:
        self._folders.update((folder.inside, *folder.passed))

    def add_file(self, place: Place) -> None:
        _check_name(place.inside, place.host)
        file = self._headers.file(place.host)
        if self._files.setdefault(place.inside, file).digest != file.digest:
            raise InputError(
                f"{place.inside} names two different files, as an include leaves a symlinked folder by '..'. "
                f"Include {place.host} by a path that does not."
            )
        self._hosts.setdefault(place.inside, place.host)
        self._folders.update(place.passed)

    def add_reachable(self, starts: Iterable[Place], search: SearchFolders) -> None:
        for folder in search:
            self.add_folder(folder)
        waiting, seen = list(starts), set()
        while waiting:
            place = waiting.pop()
            self.add_file(place)
            if (place.inside, place.host) not in seen:
                seen.add((place.inside, place.host))
                waiting += self._included_by(place, search)

    def add_whole(self, folders: Iterable[Place], search: SearchFolders) -> None:
        files = []
        for place in (place for folder in folders for place in folder.walk()):
            if os.path.isdir(place.host):
                self.add_folder(place)
            else:
                files.append(place)
        self.add_reachable(files, search)

    def add_computed(self, defined: Iterable[str], search: SearchFolders) -> None:
        """Follows each name that a macro could give, which finds those that lead out of the whole folders."""
        count = 0
        while self.computing and count < (count := len(self._files)):
            names = set(defined).union(*map(self._headers.possible_names, self._hosts.values()))
            for place in {place.parent: place for place in sorted(self.computing)}.values():
                includes = (Include(Form.ANYWHERE, name) for name in sorted(names))
                found = [one for include in includes for one in self._headers.resolve(include, place, search)]
                self.add_reachable(found, search)

    def inputs(self) -> Inputs:
        implied = {""}
        for path in (*self._files, *self._folders):
            while (path := path.rpartition("/")[0]) not in implied:
                implied.add(path)
        folders = tuple(sorted(self._folders - implied))
        for folder in folders:
            _check_name(folder, folder)
        return Inputs(files=dict(sorted(self._files.items())), folders=folders, links=self._links())

    def _links(self) -> dict[str, str]:
        equal: dict[str, dict[str, str]] = defaultdict(dict)
        for inside, file in self._files.items():
            equal[file.digest][inside] = self._hosts[inside]
        return dict(link for paths in equal.values() if len(paths) > 1 for link in same_files(paths).items())

    def _included_by(self, place: Place, search: SearchFolders) -> Iterator[Place]:
        for include in self._headers.includes(place.host):
            if include.form is Form.COMPUTED:
                self.computing.add(place)
            else:
                yield from self._headers.resolve(include, place, search)


def _check_name(inside: str, host: str) -> None:
    if not is_utf8(inside):
        raise InputError(
            f"The name of {host} is not UTF-8, or this locale is not, so workers would spell it differently. "
            "Rename it in ASCII, or use UTF-8 for both."
        )
