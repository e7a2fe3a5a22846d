"""The files that users edit, of which cmake puts copies under build/tbe."""

import codecs
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from farm.cann.plan.plan import Operator
from farm.cann.prepare.repository import (
    SHARED_FOLDERS,
    SHARED_TOPS,
    dependency,
    entries,
    is_ignored,
    source_folders,
)
from farm.cann.tree import Tree
from farm.errors import InputError
from farm.system.files import read_file
from farm.system.git import Change

MAX_DEPTH = 4
CHANGE_WORDS = {"changed": "has changed", "added": "was added", "deleted": "was deleted"}


class Mismatch(NamedTuple):
    """`how` is what happened to the original."""

    copy: Path
    original: Path
    how: Change

    @property
    def cause(self) -> str:
        return f"{self.original} {CHANGE_WORDS[self.how]}."

    def __str__(self) -> str:
        return {
            "changed": f"{self.copy} differs from its original, {self.original}.",
            "added": f"{self.original} was added, and has no copy at {self.copy}.",
            "deleted": f"{self.original} was deleted, but its copy is still at {self.copy}.",
        }[self.how]


class Originals:
    def __init__(self, tree: Tree, *, judges_every_folder: bool = False) -> None:
        """Without `judges_every_folder`, a folder with no counterpart at all is taken for a fork's way."""
        self._tree, self.root, self._judges_every_folder = tree, tree.root, judges_every_folder
        self._tbe = f"{tree.tbe.relative_to(tree.root)}/"
        self._ascendc = f"{tree.tbe}/ascendc"
        self._configs: dict[str, dict[str, list[str]]] = {}

    def original(self, path: str, soc: str) -> Path | None:
        """The original of a copy, which is given relative to the tree's root."""
        candidates = self._candidates(path, soc)
        if len(candidates) > 1:
            candidates.sort(key=lambda candidate: not _same(f"{self.root}/{path}", candidate))
        return Path(candidates[0]) if candidates else None

    def former_original(self, path: str) -> Path | None:
        """Where that of a source was, if it has been deleted."""
        inside = path.removeprefix(f"{self._tbe}ascendc/")
        places = next(self._places_of(inside), []) if inside != path else []
        return Path(places[0]) if len(places) == 1 else None

    def changed(self, paths: Iterable[str], soc: str = "") -> list[Mismatch]:
        """The copies that differ from their originals by more than line endings."""
        return [
            Mismatch(self.root / path, original, "changed")
            for path in sorted(paths)
            if (original := self.original(path, soc)) and not _same(f"{self.root}/{path}", str(original))
        ]

    def stale_configs(self, operator: Operator) -> Iterator[Mismatch]:
        for copy in filter(None, (operator.binary_json, operator.key_ini)):
            path = str(copy).removeprefix(f"{self.root}/")
            if self._candidates(path, operator.soc):
                yield from self.changed([path], operator.soc)
            elif operator.name in self.operator_folders and copy.is_relative_to(self._tree.tbe):
                yield from self._unless_generated(copy, operator.soc)

    def added_or_deleted(self, top: str) -> Iterator[Mismatch]:
        """Within one folder of ascendc/."""
        sources = {
            place: folders for place, folders in self._sources.items() if place.partition("/")[0] == top
        }
        for place, folders in sources.items():
            yield from self._added(place, folders)
        if any(sources.values()):
            yield from self._deleted(top)

    def mismatches_in(self, top: str) -> list[Mismatch]:
        """Of every kind, within one folder of ascendc/."""
        found, prefix = list(self.added_or_deleted(top)), f"{self._tbe}ascendc/{top}/"
        files = [name for name, entry in _files(f"{self._ascendc}/{top}", prefix) if not entry.is_symlink()]
        return found + [one for one in self.changed(files) if one not in found]

    def config_mismatches(self, name: str, soc: str) -> Iterator[Mismatch]:
        """cmake copies an operator's config folder only if that has the binary JSON."""
        copies = self._tree.tbe / "config" / soc / name
        folders = (Path(folder, "op_host/config", soc) for folder in self.operator_folders.get(name, ()))
        folder = next((one for one in folders if one.joinpath(f"{name}_binary.json").is_file()), None)
        if not (folder and copies.is_dir()):
            return
        # Upstream's scripts write further files beside the copies.
        files = {file for file, _ in _files(str(folder))}
        files |= {file for file, _ in _files(str(copies)) if file.endswith(("_binary.json", ".ini"))}
        for file in sorted(files):
            copy, original = copies / file, folder / file
            if not original.is_file():
                yield from [Mismatch(copy, original, "deleted")] * copy.exists()
            elif not copy.is_file() or not _same(str(copy), str(original)):
                # A link would lead nowhere among the copies.
                yield Mismatch(copy, original.resolve(), "changed" if copy.exists() else "added")

    @cached_property
    def operator_folders(self) -> dict[str, list[str]]:
        """By name. Several can share one, as the `common` of each category does."""
        by_name = defaultdict(list)
        for folder in sorted(self._operator_folders_in(str(self.root), MAX_DEPTH)):
            by_name[os.path.basename(folder)].append(folder)
        return dict(by_name)

    def _candidates(self, path: str, soc: str) -> list[str]:
        if not path.startswith(self._tbe) or not self._has_originals:
            return []
        match path.removeprefix(self._tbe).split("/", 1):
            case ["ascendc", name]:
                return [file for files in self._places_of(name) for file in files if os.path.isfile(file)]
            case ["config", rest] if rest.count("/") >= 2:
                folder_soc, name, file = rest.split("/", 2)
                files = self._configs_of(soc or folder_soc).get(file, [])
                return [file for file in files if f"/{name}/op_host/" in file] or list(files)
        return []

    def _places_of(self, name: str) -> Iterator[list[str]]:
        """Where a copy's original could be, for each copied folder around it, the innermost first."""
        place, rest = name, ""
        while place:
            if place in self._sources:
                yield [f"{folder}{rest}" for folder in self._sources[place]]
            place, _, last = place.rpartition("/")
            rest = f"/{last}{rest}"

    def _added(self, place: str, folders: Sequence[str]) -> list[Mismatch]:
        """Of several folders with one name, cmake copies one. One of which nothing has a copy is not it."""
        top = place.partition("/")[0]
        is_expected = top in SHARED_TOPS or os.path.isdir(f"{self._ascendc}/{top}")
        is_the_one = self._judges_every_folder and is_expected and len(folders) == 1
        candidates = []
        for folder in folders:
            pairs = [(f"{self._ascendc}/{place}/{name}", entry.path) for name, entry in _files(folder)]
            lacking = [pair for pair in pairs if not os.path.lexists(pair[0]) and os.path.exists(pair[1])]
            if (copied := len(pairs) - len(lacking)) or is_the_one:
                candidates.append((copied, -len(lacking), lacking))
        *_, lacking = max(candidates, default=(0, 0, []))
        return [Mismatch(Path(copy), Path(original), "added") for copy, original in lacking]

    def _deleted(self, folder: str) -> Iterator[Mismatch]:
        for entry in entries(f"{self._ascendc}/{folder}"):
            name = f"{folder}/{entry.name}"
            places = list(self._places_of(name))
            found = [path for paths in places for path in paths if os.path.lexists(path)]
            leads_on = any(f"{place}/".startswith(f"{name}/") for place in SHARED_FOLDERS)
            if is_ignored(entry.name) or not (leads_on or (places and places[0])):
                continue
            if not found and not leads_on:
                yield Mismatch(Path(entry), Path(places[0][0]), "deleted")
            elif found and not any(_is_same_kind(entry, path) for path in found):
                yield Mismatch(Path(entry), Path(found[0]), "changed")
            elif entry.is_dir(follow_symlinks=False):
                yield from self._deleted(name)

    def _unless_generated(self, copy: Path, soc: str) -> Iterator[Mismatch]:
        """A binary JSON with no original is made from the operator's definition. A key ini never is."""
        name = copy.parent.name
        generated = self._tree.build / f"binary/{soc}/gen/{name}/{copy.name}"
        if copy.suffix == ".ini" or (generated.is_file() and not _same(str(copy), str(generated))):
            yield Mismatch(
                copy, Path(self.operator_folders[name][0], "op_host/config", soc, copy.name), "deleted"
            )

    def _configs_of(self, soc: str) -> dict[str, list[str]]:
        """By file name, since one folder can hold the files of several operators."""
        if soc not in self._configs:
            self._configs[soc] = defaultdict(list)
            for folders in self.operator_folders.values():
                for entry in (e for folder in folders for e in entries(f"{folder}/op_host/config/{soc}")):
                    self._configs[soc][entry.name].append(entry.path)
        return self._configs[soc]

    @cached_property
    def _has_originals(self) -> bool:
        return bool(self.operator_folders) or any(self._sources.values())

    @cached_property
    def _sources(self) -> dict[str, list[str]]:
        """By a folder under ascendc/: those that it may be a copy of. Or, if none exists, where one was."""
        sources = {
            name: [f"{one}/op_kernel" for one in folders] for name, folders in self.operator_folders.items()
        }
        has_kernels = any(os.path.isdir(folder) for folders in sources.values() for folder in folders)
        for place, (repository, path) in SHARED_FOLDERS.items():
            home = dependency(self._tree, repository) if repository else self.root
            sources[place] = list(
                dict.fromkeys([*sources.get(place, []), *([f"{home}/{path}"] if home else [])])
            )
        for top in {entry.name for entry in entries(self._ascendc) if entry.is_dir()} - sources.keys():
            has_target = os.path.isdir(f"{self._tree.build}/CMakeFiles/{top}_src_copy.dir")
            if top == "common" or has_target or self._judges_every_folder:
                sources[top] = [f"{self.root}/*/{top}/op_kernel"]
        return {
            place: list(filter(os.path.isdir, folders)) or folders[:has_kernels]
            for place, folders in sources.items()
        }

    def _operator_folders_in(self, folder: str, depth: int) -> Iterator[str]:
        names = {entry.name for entry in source_folders(self._tree, folder, entries(folder))}
        if names & {"op_kernel", "op_host"}:
            yield folder
        for name in names if depth else ():
            if not name.startswith("op_"):
                yield from self._operator_folders_in(f"{folder}/{name}", depth - 1)


def _files(folder: str, prefix: str = "") -> Iterator[tuple[str, os.DirEntry[str]]]:
    """A link to a folder counts as a file, as it does for `cp -r`."""
    for entry in entries(folder):
        if is_ignored(entry.name):
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from _files(entry.path, f"{prefix}{entry.name}/")
        else:
            yield prefix + entry.name, entry


def _is_same_kind(copy: os.DirEntry[str], original: str) -> bool:
    if copy.is_symlink():
        return os.path.islink(original) and os.readlink(original) == os.readlink(copy)
    return copy.is_dir() == os.path.isdir(original)


def _same(copy: str, original: str) -> bool:
    try:
        one, other = read_file(copy), read_file(original)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. Restore it.") from error
    return one == other or _plain(one) == _plain(other)


def _plain(data: bytes) -> bytes:
    """As dos2unix leaves it."""
    return data.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
