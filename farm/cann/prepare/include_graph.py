"""Which of a repository's files include which, as far as can be told without the search folders."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, cached_property

from farm.cann.prepare.parsers import ANGLED, ANY, included_names
from farm.cann.prepare.repository import copy_of, is_header
from farm.cann.prepare.source_files import SourceFiles
from farm.cann.prepare.units import Units, is_shared

_CLIMBING = re.compile(r"^(?:\.\./)+")


class IncludeGraph:
    def __init__(self, files: SourceFiles, units: Units, compiled: Mapping[str, Sequence[str]]) -> None:
        """`compiled` has, for a source, further files that the host compiler is known to have read."""
        self._files, self._units, self._compiled = files, units, compiled
        self.included_by = cache(self._find_included)
        self._found_elsewhere = cache(self._find_elsewhere)

    def reached_from(self, starts: Iterable[str]) -> set[str]:
        """The files, and all that they include, even through others."""
        return reachable(starts, self.included_by)

    def files_named(self, names: Iterable[str]) -> list[str]:
        return [path for name in names for path in self._by_name.get(name, ())]

    def _find_included(self, path: str) -> set[str]:
        found = {*self._compiled.get(path, ()), *self._files.links_behind(path)}
        folder, unit = path.rpartition("/")[0], self._units.owner(path)
        for written in self._files.parsed(path, included_names):
            if written == ANY:
                found |= self._all_headers
                continue
            name = written.removeprefix(ANGLED)
            beside = os.path.normpath(os.path.join(folder, name))
            may_be_unlisted = "/" in name or path not in self._listed
            is_beside = beside in self._listed or (may_be_unlisted and self._files.is_file(beside))
            if is_beside:
                found.add(beside)
            # A kernel's way out of its folder leads elsewhere among the copies.
            if not is_beside or name != written or (name.startswith("..") and copy_of(path)):
                found.update(self._found_elsewhere(name, unit if "/" not in name else None))
        return found

    def _find_elsewhere(self, name: str, unit: str | None) -> list[str]:
        """Any file whose path, or whose copy's path, ends so. A bare name prefers its own or shared code."""
        inner = _CLIMBING.sub("", os.path.normpath(name))
        if os.path.isabs(inner):
            inner = os.path.relpath(inner, self._files.tree.root)
        namesakes = self._by_name.get(os.path.basename(inner), ())
        paths = [
            one
            for one in namesakes
            if f"/{one}".endswith(f"/{inner}") or f"/{copy_of(one)}".endswith(f"/{inner}")
        ]
        if unit is None:
            return paths or ([inner] if self._files.is_file(inner) else [])
        return [
            one for one in paths if (owner := self._units.owner(one)) == unit or is_shared(owner)
        ] or paths

    @cached_property
    def _listed(self) -> set[str]:
        return set(self._files.listing.files)

    @cached_property
    def _all_headers(self) -> set[str]:
        return set(filter(is_header, self._listed))

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        by_name = defaultdict(list)
        for path in self._listed:
            by_name[path.rpartition("/")[2]].append(path)
        return by_name


def reachable(starts: Iterable[str], leads_to: Callable[[str], set[str]]) -> set[str]:
    pending = list(starts)
    reached = set(pending)
    while pending:
        found = leads_to(pending.pop()) - reached
        reached |= found
        pending += found
    return reached
