"""The files that a compile can reach from its main source, by following includes."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Set
from functools import cache
from itertools import islice
from typing import TypeVar

from farm.action import File, Inputs
from farm.cann.inputs.includes import (
    Form,
    Include,
    defined_names,
    find_includes,
    identifiers,
    may_start_a_probe,
    possible_names,
    probe_pieces,
    spell_a_probe,
)
from farm.cann.inputs.mounts import Mounts
from farm.cann.inputs.paths import Place
from farm.cann.inputs.toolkit_includes import ToolkitIncludes
from farm.errors import InputError
from farm.store.snapshot import Snapshot
from farm.system.files import is_utf8, same_files

MAX_WHOLE_FOLDER_FILES = 100_000
# Their order differs between projects, compilers and SOCs, so a match in any of them counts.
SearchFolders = tuple[Place, ...]
Parsed = TypeVar("Parsed")


class Headers:
    """What is known of the source files. Each is looked for, snapshotted and scanned once."""

    def __init__(
        self, snapshot: Snapshot, on_every_host: Callable[[str], bool], toolkit: ToolkitIncludes
    ) -> None:
        self._snapshot, self.toolkit = snapshot, toolkit
        # By their first step, so that one listing of a folder rules most of them out.
        self._toolkits_names: dict[str, list[str]] = defaultdict(list)
        for name in toolkit.names:
            self._toolkits_names[name.partition("/")[0]].append(name)
        self.named_by_toolkit = cache(self._named_by_toolkit)
        self.on_every_host = on_every_host
        self._find = cache(_find)
        self.file = cache(self._file)
        self.is_linked = cache(self._is_linked)
        self.includes, self.possible_names = self._parsing(find_includes), self._parsing(possible_names)
        self.defined_names, self.probe_pieces = self._parsing(defined_names), self._parsing(probe_pieces)
        self.may_start_a_probe, self.identifiers = (
            self._parsing(may_start_a_probe),
            self._parsing(identifiers),
        )

    def _parsing(self, parse: Callable[[bytes], Parsed]) -> Callable[[str], Parsed]:
        return cache(lambda host: self._snapshot.parsed(self.file(host).digest, parse))

    def _named_by_toolkit(self, folder: Place) -> list[Place]:
        """The files that a toolkit's header would find in this search folder."""
        steps = [".", ".."]
        with contextlib.suppress(NotADirectoryError, FileNotFoundError):
            steps += sorted(os.listdir(folder.host)) if self._toolkits_names else ()
        names = (name for step in steps for name in self._toolkits_names.get(step, ()))
        return list(filter(None, map(folder.file, names)))

    def _is_linked(self, folder: str) -> bool:
        return bool(folder) and (os.path.islink(folder) or self.is_linked(folder.rpartition("/")[0]))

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
                "within the tree, or through an -I option."
            ) from None

    def _file(self, host: str) -> File:
        return File(digest=self._snapshot.add_file(host).digest)


class _OutOfReach(Exception):
    """A file that exists here, and can be in no sandbox."""


def _find(folder: Place, name: str) -> Place | None:
    found = folder.file(name)
    if not found and ".." in name and os.path.isfile(path := f"{folder.host}/{name}"):
        raise _OutOfReach(f"{os.path.realpath(path)} by a path that leads outside the tree")
    return found


class Closure:
    """The inputs of one operator, as they are gathered."""

    def __init__(self, headers: Headers) -> None:
        self._headers = headers
        self._files: dict[str, File] = {}
        self._hosts: dict[str, str] = {}
        self._folders: set[str] = set()
        self._passed: set[str] = set()
        # Each file that was scanned, with the search folders that it was scanned for.
        self._scanned: set[tuple[Place, SearchFolders]] = set()
        self.has_computed_include = False

    def add_folder(self, folder: Place) -> None:
        self._folders.add(folder.inside)
        self.add_way(folder)

    def add_way(self, place: Place) -> None:
        self._passed.update(place.passed)

    @property
    def climbed_to(self) -> list[str]:
        """The folders that some way has entered by '..'."""
        return sorted(os.path.dirname(folder) for folder in self._passed)

    def has_used(self, folder: Place) -> bool:
        """Whether an include could be found in this search folder."""
        names = {include.name for host in self._hosts.values() for include in self._headers.includes(host)}
        is_named = any(map(folder.file, names)) or bool(self._headers.named_by_toolkit(folder))
        return self.has_computed_include or is_named

    def add_file(self, place: Place) -> None:
        file = self._headers.file(place.host)
        if self._files.setdefault(place.inside, file).digest != file.digest:
            raise _two_meanings(place.host)
        self._hosts.setdefault(place.inside, place.host)
        self.add_way(place)

    def add_reachable(self, starts: Iterable[Place], search: SearchFolders) -> None:
        for folder in search:
            self.add_folder(folder)
        waiting, seen = list(starts), set()
        while waiting:
            place = waiting.pop()
            self.add_file(place)
            if (place.inside, place.host) not in seen:
                seen.add((place.inside, place.host))
                self._scanned.add((place, search))
                waiting += self._included_by(place, search)

    def add_named_indirectly(self, defined: Set[Include], search: SearchFolders) -> None:
        """Follows what the toolkit's headers can include, and notes if macros can look for a file."""
        headers, known = self._headers, 0
        self.add_reachable((one for folder in search for one in headers.named_by_toolkit(folder)), search)
        while headers.toolkit.has_computed and known < len(self._files):
            known = len(self._files)
            names = {
                name for _, name in set(defined).union(*map(headers.defined_names, self._hosts.values()))
            }
            found = (folder.file(name) for name in sorted(names) if name[0] != "/" for folder in search)
            self.add_reachable(filter(None, found), search)
        if macros := headers.toolkit.probe_macros:
            self.has_computed_include |= any(
                macros & headers.identifiers(one) for one in self._hosts.values()
            )
        if any(map(headers.may_start_a_probe, self._hosts.values())):
            pieces = set[bytes]().union(*map(headers.probe_pieces, self._hosts.values()))
            self.has_computed_include |= spell_a_probe(pieces)

    def add_whole(self, folders: Iterable[Place], search: SearchFolders) -> None:
        files = []
        outermost: list[Place] = []
        for folder in sorted(folders):
            if not any(f"{folder.inside}/".startswith(f"{outer.inside}/") for outer in outermost):
                outermost.append(folder)
        for place in (place for folder in outermost for place in _walk(folder)):
            if os.path.isdir(place.host):
                self.add_folder(place)
            else:
                files.append(place)
        self.add_reachable(files, search)

    def add_computed(self, defined: Set[Include], search: SearchFolders) -> list[Place]:
        """Follows each name that a macro could give. Returns the folders that one could be found in."""
        known = 0
        while known < len(self._files):
            known, places = len(self._files), {place.parent: place for place, _ in sorted(self._scanned)}
            names = sorted(
                {*defined}.union(*map(self._headers.possible_names, self._hosts.values())), key=str
            )
            for form, name in names:
                include = Include(Form.ANYWHERE, name)
                found = [
                    one for place in places.values() for one in self._headers.resolve(include, place, search)
                ]
                if form is Form.COMPUTED and "../" in name and not found:
                    raise InputError(
                        f"A macro may turn {name} into the name of a file, and farm cannot tell which. "
                        f"Write the name in quotes, in {min(self._hosts.values())} or what it includes."
                    )
                self.add_reachable(found, search)
        return list(places)

    def inputs(self, mounts: Mounts) -> Inputs:
        self._check_linked_folders()
        hosts = {mounts.placed(inside): host for inside, host in self._hosts.items()}
        files = {path: self._headers.file(host) for path, host in sorted(hosts.items())}
        wanted, implied = set(map(mounts.placed, self._folders | self._passed)), {""}
        for path in (*files, *wanted):
            while (path := path.rpartition("/")[0]) not in implied:
                implied.add(path)
        folders = tuple(sorted(wanted - implied))
        for path in (*files, *folders):
            _check_name(path, hosts.get(path, path))
        return Inputs(files=files, folders=folders, links=_links(files, hosts))

    def _check_linked_folders(self) -> None:
        """In the sandbox a linked folder is a plain one, from which '..' leads to another place."""
        folders = {host.rpartition("/")[0] for host in self._hosts.values()}
        if not any(map(self._headers.is_linked, folders)):
            return
        for place, search in self._scanned:
            for include in self._headers.includes(place.host):
                found = {one.inside for one in self._headers.resolve(include, place, search)}
                near = () if include.form is Form.ANGLED else (place.parent,)
                for folder in (*near, *search):
                    inside = os.path.normpath(os.path.join(folder.inside, include.name))
                    # A way through a folder that does not exist fails in the sandbox too.
                    if inside in self._files and _lacks_only_the_file(f"{folder.host}/{include.name}"):
                        raise _two_meanings(self._hosts[inside])
                    if inside in found and include.form is Form.QUOTED and folder in near:
                        break

    def _included_by(self, place: Place, search: SearchFolders) -> Iterator[Place]:
        for include in self._headers.includes(place.host):
            if include.form is Form.COMPUTED:
                self.has_computed_include = True
            else:
                yield from self._headers.resolve(include, place, search)


def _walk(folder: Place) -> list[Place]:
    places = list(islice(folder.walk(), MAX_WHOLE_FOLDER_FILES + 1))
    if len(places) > MAX_WHOLE_FOLDER_FILES:
        raise InputError(
            f"farm cannot tell which files of {folder.host} a compile reads, and there are more than "
            f"{MAX_WHOLE_FOLDER_FILES:,}. Name a smaller include folder, or write each include's name out."
        )
    return places


def _links(files: dict[str, File], hosts: dict[str, str]) -> dict[str, str]:
    equal: dict[str, dict[str, str]] = defaultdict(dict)
    for inside, host in hosts.items():
        equal[files[inside].digest][inside] = host
    return dict(link for paths in equal.values() if len(paths) > 1 for link in same_files(paths).items())


def _lacks_only_the_file(path: str) -> bool:
    return not os.path.isfile(path) and ("/../" not in path or os.path.isdir(path.rpartition("/../")[0]))


def _two_meanings(host: str) -> InputError:
    return InputError(
        f"One path names two different files, as an include leaves a symlinked folder by '..'. "
        f"Include {host} by a path that does not."
    )


def _check_name(inside: str, host: str) -> None:
    if not is_utf8(inside):
        raise InputError(
            f"The name of {host} is not UTF-8, or this locale is not, so workers would spell it differently. "
            "Rename it in ASCII, or use UTF-8 for both."
        )
