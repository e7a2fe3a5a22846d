"""The files that each of a unit's products is made from.

product    is made from
---------  -----------------------------------------------------------------------------------
kernels    the sources in op_kernel, and what they include
generated  the cmake files, the generator scripts, the definitions, and what those include
library    the other host sources, and what they include
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Literal

from farm.cann.prepare.include_graph import IncludeGraph
from farm.cann.prepare.parsers import forced_includes
from farm.cann.prepare.repository import Role, is_header
from farm.cann.prepare.source_files import Parser, SourceFiles
from farm.cann.prepare.units import Units

Product = Literal["kernels", "generated", "library"]


class UnitReads:
    def __init__(self, files: SourceFiles, compiled: Mapping[str, Sequence[str]]) -> None:
        self.files, self.units = files, Units(files)
        self.graph = IncludeGraph(files, self.units, compiled)
        self.of = cache(self._find_read)
        self.readers = cache(self._find_readers)

    def found_in(self, paths: Iterable[str], parser: Parser) -> set[str]:
        return {word for path in paths for word in self.files.parsed(path, parser)}

    def _find_read(self, product: Product, unit: str) -> set[str]:
        files = self.units.files
        if product == "kernels":
            return self.graph.reached_from(path for path in files(unit, Role.KERNEL) if not is_header(path))
        if product == "library":
            forced = self.graph.files_named(self.found_in(files(unit, Role.RULE), forced_includes))
            return self.graph.reached_from([*files(unit, Role.LIBRARY), *forced])
        rules = (one for path in files(unit, Role.RULE) for one in (path, *self.files.links_behind(path)))
        return {*rules, *self.graph.reached_from(files(unit, Role.DEFINITION))}

    def _find_readers(self, product: Product) -> dict[str, list[str]]:
        """The units that read each file."""
        return index(self.units.all, lambda unit: self.of(product, unit))


def index(values: Iterable[str], keys_of: Callable[[str], Iterable[str]]) -> dict[str, list[str]]:
    by_key = defaultdict(list)
    for value in values:
        for key in keys_of(value):
            by_key[key].append(value)
    return dict(by_key)
