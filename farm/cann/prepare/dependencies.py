"""The other units that an operator needs, so that a limited tree gives it the kernels of a whole one."""

import os
import re
from collections.abc import Iterable, Iterator
from functools import cache, cached_property

from farm.cann.prepare import parsers
from farm.cann.prepare.include_graph import reachable
from farm.cann.prepare.repository import Role
from farm.cann.prepare.unit_reads import UnitReads, index
from farm.cann.prepare.units import SHARED, is_shared

# A struct that is a field of another is registered under its own name and this.
_FIELD_SUFFIX = "Op"
# A macro call, or a name that is pasted together from letters.
_BUILT_NAME = re.compile(r"\(|##[A-Za-z]")


class Dependencies:
    def __init__(self, reads: UnitReads) -> None:
        self._reads, self._units, self._files = reads, reads.units, reads.files
        self.units_that_affect = cache(self._find_units_that_affect)

    def needed_for(self, units: Iterable[str]) -> set[str]:
        """These units, and all that must be configured with them."""
        starts = {one for unit in units for one in (unit, *self.units_that_affect(unit))}
        needed = reachable(starts, lambda unit: self._units.dependencies(unit) | self._called_by(unit))
        return needed - {SHARED}

    def _find_units_that_affect(self, unit: str) -> set[str]:
        """The other units that can change what an operator takes from the library, or its options.

        Host code registers tiling structs under an operator's type, from any folder. And of two structs with
        one name, the library may keep either.
        """
        if is_shared(unit):
            return set()
        own = self._reads.of("library", unit)
        structs = self._reads.found_in(own, parsers.tiling_structs)
        fields = {name + _FIELD_SUFFIX for name in structs}
        names = {unit, parsers.ANY, *(fields - self._reads.found_in(own, parsers.registered_names))}
        found = {other for name in names for other in self._named_by.get(name, ())}
        namesakes = {path for struct in structs for path in self._files_by_struct.get(struct, ())} - own
        return found.union(*map(self._compiled_by, namesakes)) - {unit}

    def _compiled_by(self, path: str) -> list[str]:
        """Enough units to bring a file into the library."""
        readers, owner = self._reads.readers("library")[path], self._units.owner(path)
        return [owner] if owner in readers else readers

    def _called_by(self, unit: str) -> set[str]:
        """The units with the source of a header that this one includes. The library needs them to load."""
        if is_shared(unit):
            return set()
        headers = (path for path in self._reads.of("library", unit) if self._units.owner(path) != unit)
        beside = (f"{os.path.splitext(header)[0]}.cpp" for header in headers)
        return {self._units.owner(path) for path in beside if path in self._reads.readers("library")}

    @cached_property
    def _named_by(self) -> dict[str, list[str]]:
        """By an operator's unit or a field's struct: the units whose host code or cmake files name it."""
        units = self._units.all - self._units.examples
        return index(units, lambda unit: {*self._registered_by(unit), *self._given_options_by(unit)})

    def _registered_by(self, unit: str) -> Iterator[str]:
        read, unit_of = self._reads.of("library", unit), self._units.unit_of
        has_unknown_name = False
        for path in read:
            for written in self._files.parsed(path, parsers.registered_names):
                if named := unit_of(written) or unit_of(written.rpartition("_")[0]):
                    # If the operator or a dependency of it reads that header, other readers add nothing.
                    sure = {named, *self._units.dependencies(named)}
                    if unit in sure or sure.isdisjoint(self._reads.readers("library")[path]):
                        yield named
                elif _BUILT_NAME.search(written):
                    yield parsers.ANY
                elif written.endswith(_FIELD_SUFFIX):
                    yield written
                else:
                    has_unknown_name = True
        if has_unknown_name:
            # It may be a macro, or a macro's parameter.
            own = (path for path in read if self._units.owner(path) == unit)
            yield from filter(None, map(unit_of, self._reads.found_in(own, parsers.capitalised_words)))

    def _given_options_by(self, unit: str) -> Iterator[str]:
        words = self._reads.found_in(self._units.files(unit, Role.RULE), parsers.cmake_words)
        if unit != SHARED and "add_ops_compile_options" in words:
            yield from (self._units.types[word] for word in words if word in self._units.types)
            if "ALL" in words:
                yield parsers.ANY

    @cached_property
    def _files_by_struct(self) -> dict[str, list[str]]:
        compiled = self._reads.readers("library")
        return index(compiled, lambda path: self._files.parsed(path, parsers.tiling_structs))
