"""Divides a repository's files into the units that cmake can be limited to, and finds its operators.

A unit is an operator's folder, or a folder of code that some operators share, such as `matmul/common`.
It is known by the name that cmake has for it. All other files belong to the unit SHARED.
"""

import os
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cache, cached_property

from farm.cann.plan.plan import Operator
from farm.cann.prepare.parsers import declared_dependencies, defined_types
from farm.cann.prepare.repository import EXAMPLES, EXPERIMENTAL, Role, defined_name, role_of
from farm.cann.prepare.source_files import SourceFiles

SHARED = ""
_COMMON = ".common"
_PARTS = ("op_kernel", "op_host", "op_tiling", "op_api", "op_graph")
# These have folders of those names too.
_NOT_CATEGORIES = ("common", "scripts", "cmake", "third_party", "..")


def is_shared(unit: str) -> bool:
    return unit == SHARED or unit.endswith(_COMMON)


class Units:
    def __init__(self, files: SourceFiles) -> None:
        self._files = files
        self._owner_of_folder = cache(self._find_owner)

    def owner(self, path: str) -> str:
        return self._owner_of_folder(path.rpartition("/")[0])

    def files(self, unit: str, role: Role | None) -> list[str]:
        return self._by_unit.get(unit, {}).get(role, [])

    @cached_property
    def all(self) -> set[str]:
        return {SHARED, *self._names.values()}

    @cached_property
    def in_whole_tree(self) -> set[str]:
        """The operators' units that cmake takes if it is not limited. Examples must be named."""
        wants_experiments = self._files.tree.is_on("ENABLE_EXPERIMENTAL")
        tops = ((name, folder.partition("/")[0]) for folder, name in self._names.items())
        return {
            name
            for name, top in tops
            if not is_shared(name) and top != EXAMPLES and (top == EXPERIMENTAL) == wants_experiments
        }

    @cached_property
    def examples(self) -> set[str]:
        found = {name for folder, name in self._names.items() if folder.startswith(f"{EXAMPLES}/")}
        return found - self.in_whole_tree

    @cached_property
    def operators(self) -> dict[str, list[str]]:
        """The units that have a definition, each with the types that can be read in it."""
        definitions = {unit: self.files(unit, Role.DEFINITION) for unit in sorted(self.all)}
        return {
            unit: [op_type for path in paths for op_type in self._files.parsed(path, defined_types)]
            for unit, paths in definitions.items()
            if paths and not is_shared(unit)
        }

    @cached_property
    def types(self) -> dict[str, str]:
        """The unit of each type."""
        return {op_type: unit for unit, types in self.operators.items() for op_type in types}

    def unit_of(self, op_type: str, name: str = "") -> str | None:
        """`name` is the one that the ops-info gives the operator."""
        spelt_alike = self._by_letters.get(_letters(op_type))
        return self.types.get(op_type) or (name if name and name in self.all else spelt_alike)

    def of(self, operator: Operator) -> str | None:
        return self.unit_of(operator.type, operator.name)

    def has_kernel(self, unit: str) -> bool:
        return bool(self.files(unit, Role.KERNEL))

    def label(self, unit: str) -> str:
        """What the user calls it."""
        return "+".join(self.operators.get(unit, ())) or unit

    def matching(self, pattern: str) -> set[str]:
        """The units of the operators that a name, a glob or a folder selects."""
        if "/" in pattern:
            named = self._files.tree.operator_folders_in(pattern)
            return named & self.operators.keys() & (self.in_whole_tree | self.examples)
        is_glob = not set("*?[").isdisjoint(pattern)
        candidates = self.operators.keys() & (self.in_whole_tree | (set() if is_glob else self.examples))
        return {
            unit
            for unit in candidates
            if any(fnmatchcase(word.lower(), pattern.lower()) for word in self._spellings(unit))
        }

    def dependencies(self, unit: str) -> set[str]:
        """Those that its cmake files declare, and the common code of its category."""
        rules = self.files(unit, Role.RULE) if unit != SHARED else []
        declared = {word for path in rules for word in self._files.parsed(path, declared_dependencies)}
        return (declared | self.common_code_of(unit)) & self.all

    def common_code_of(self, unit: str) -> set[str]:
        categories = (os.path.basename(os.path.dirname(folder)) for folder in self._folders.get(unit, ()))
        return {category + _COMMON for category in categories} & self.all

    def _spellings(self, unit: str) -> Iterator[str]:
        yield unit
        yield from self.operators[unit] or [_letters(unit)]
        yield from map(defined_name, self.files(unit, Role.DEFINITION))

    def _find_owner(self, folder: str) -> str:
        if not folder:
            return SHARED
        return self._owner_of_folder(folder.rpartition("/")[0]) or self._names.get(folder, SHARED)

    @cached_property
    def _names(self) -> dict[str, str]:
        """The name of each unit's folder."""
        names = {}
        for folder in {path.rpartition("/")[0] for path in self._files.listing.files}:
            parts = folder.split("/")
            depth = next((depth for depth, part in enumerate(parts) if part in _PARTS), 0)
            if depth and parts[0] not in _NOT_CATEGORIES:
                is_common = parts[depth - 1] == "common"
                names["/".join(parts[:depth])] = parts[depth - 2] + _COMMON if is_common else parts[depth - 1]
        return names

    @cached_property
    def _folders(self) -> dict[str, list[str]]:
        folders = defaultdict(list)
        for folder, name in self._names.items():
            folders[name].append(folder)
        return dict(folders)

    @cached_property
    def _by_letters(self) -> dict[str, str]:
        """For a unit whose type cannot be read."""
        return {_letters(unit): unit for unit in self.all if unit and not self.operators.get(unit)}

    @cached_property
    def _by_unit(self) -> dict[str, dict[Role | None, list[str]]]:
        found: dict[str, dict[Role | None, list[str]]] = defaultdict(lambda: defaultdict(list))
        for path in self._files.listing.files:
            found[self.owner(path)][role_of(path)].append(path)
        return dict(found)


def _letters(name: str) -> str:
    return name.replace("_", "").lower()
