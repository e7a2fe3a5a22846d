"""What each file of a repository goes into. Staleness, preparing and `--changed` all ask here.

product    is made from
---------  -----------------------------------------------------------------------------------
kernels    the sources in op_kernel, what they include, and the files in op_host/config
generated  the cmake files, the generator scripts, the definitions, and what those include
library    the other host sources, and what they include
"""

import contextlib
import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any, Literal, NamedTuple

from farm.cann.prepare import parsers
from farm.cann.prepare.include_graph import IncludeGraph, reachable
from farm.cann.prepare.repository import OPTIONS_FILE, Role, copy_of, is_header, is_source, role_of
from farm.cann.prepare.source_files import Parser, SourceFiles
from farm.cann.prepare.units import SHARED, Units, is_shared
from farm.cann.tree import BINARY_CONFIG
from farm.system.git import Change

Product = Literal["kernels", "generated", "library"]
# A struct that is a field of another is registered under its own name and this.
_FIELD_SUFFIX = "Op"
# A macro call, or a name that is pasted together from letters.
_BUILT_NAME = re.compile(r"\(|##[A-Za-z]")


class Outdated(NamedTuple):
    """The units whose products a change outdates. SHARED stands for all."""

    generated: set[str]
    library: set[str]
    # cmake lists the library's sources only when it configures.
    changes_source_list: bool


class Effects:
    def __init__(self, files: SourceFiles, compiled: Mapping[str, Sequence[str]]) -> None:
        self.files, self.units = files, Units(files)
        self.graph = IncludeGraph(files, self.units, compiled)
        self.read_for = cache(self._find_read)
        self._readers = cache(self._find_readers)
        self._affecting = cache(self._find_affecting)

    @cached_property
    def library_files(self) -> set[str]:
        return set(self._readers("library"))

    @cached_property
    def host_files(self) -> set[str]:
        """All that goes into the library or the generated files."""
        return {*self.library_files, *self._readers("generated")}

    def outdated_by(self, path: str, how: Change) -> Outdated:
        role, unit = role_of(path), self.units.owner(path)
        generated = set(self._readers("generated").get(path, ()))
        # Whether there is a binary JSON decides between copying and generating one.
        is_binary_json = role is Role.CONFIG and path.endswith("_binary.json")
        if how != "changed" and (is_binary_json or (role is Role.KERNEL and self._needs_new_rules(path))):
            generated.add(unit)
        return Outdated(
            {SHARED if is_shared(one) else one for one in generated},
            {SHARED if is_shared(one) else one for one in self._readers("library").get(path, ())},
            changes_source_list=role is Role.LIBRARY and how != "changed",
        )

    def inputs_of(self, unit: str, soc: str) -> dict[str, str]:
        """All but its kernel sources that can change an operator's kernels, with a clause that says how."""
        shared = [SHARED, *self.units.common_code_of(unit)]
        configs = self._configs(unit, soc)
        groups = {
            "": [*configs, *self.read_for("generated", unit), *self.read_for("library", unit)],
            ", and it affects how every operator is built": [
                *(path for one in shared for path in self.read_for("generated", one)),
                *(path for path in self.units.files(SHARED, None) if path.startswith(BINARY_CONFIG)),
            ],
            ", and all operators share that host code": self._host_code_of(shared),
            ", and that code has a say in this operator": self._host_code_of(
                self._affecting(unit), "generated"
            ),
        }
        binary_jsons = (path for path in configs if path.endswith("_binary.json"))
        if any(self.files.parsed(path, parsers.static_kernels) for path in binary_jsons):
            runs = ", and a kernel with a static shape runs the tiling code"
            groups[runs] = self._host_code_of(self.needed_for([unit]))
        inputs = {path: how for how, paths in reversed(groups.items()) for path in paths}
        # Each operator has its own entries there.
        inputs.pop(OPTIONS_FILE, None)
        return inputs

    def options_of(self, unit: str) -> list[Any]:
        """Its entries in ascendc_config.json."""
        names = {unit, *self.units.operators.get(unit, ()), parsers.ANY, "ALL"}
        return [entry for name, entry in self._options if name in names or self.units.unit_of(name) == unit]

    def compile_options_of(self, op_type: str, soc: str) -> list[str]:
        with contextlib.suppress(TypeError, KeyError):
            entries = (one for name, one in self._options if name == op_type and soc in one["compute_units"])
            return [str(option) for entry in entries for option in entry["compile_options"][soc]]
        return []

    def fingerprint(self, unit: str, soc: str) -> str:
        """It changes whenever the operator's kernels may."""
        paths = sorted({*self.inputs_of(unit, soc), *self.read_for("kernels", unit)})
        facts = [paths, list(map(self.files.digest, paths)), self.options_of(unit)]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()

    def needed_for(self, units: Iterable[str]) -> set[str]:
        """These units, and all that must be configured with them to give the kernels of a whole tree."""

        starts = {one for unit in units for one in (unit, *self._affecting(unit))}
        return reachable(starts, lambda unit: self.units.dependencies(unit) | self._called_by(unit)) - {
            SHARED
        }

    def is_defined_for(self, unit: str, soc: str) -> bool:
        """With no SOC, or in doubt, it is."""
        definitions = self.graph.reached_from(self.units.files(unit, Role.DEFINITION))
        socs = self._found_in(definitions, parsers.defined_socs)
        return not (soc and socs) or not socs.isdisjoint({soc, parsers.ANY}) or bool(self._configs(unit, soc))

    def _find_read(self, product: Product, unit: str) -> set[str]:
        files = self.units.files
        if product == "kernels":
            return self.graph.reached_from(path for path in files(unit, Role.KERNEL) if not is_header(path))
        if product == "library":
            return self.graph.reached_from(files(unit, Role.LIBRARY))
        rules = (one for path in files(unit, Role.RULE) for one in (path, *self.files.links_behind(path)))
        return {*rules, *self.graph.reached_from(files(unit, Role.DEFINITION))}

    def _find_readers(self, product: Product) -> dict[str, list[str]]:
        return self._index(lambda unit: self.read_for(product, unit), self.units.all)

    def _configs(self, unit: str, soc: str) -> list[str]:
        """One folder can hold the files of several operators."""
        paths = {*self.units.files(unit, Role.CONFIG), *self._configs_by_name.get(unit, ())}
        own = (path for path in paths if f"op_host/config/{soc}{'/' * bool(soc)}" in path)
        return [one for path in own for one in (path, *self.files.links_behind(path))]

    def _host_code_of(self, units: Iterable[str], *more: Product) -> list[str]:
        products: tuple[Product, ...] = ("library", *more)
        return [path for unit in units for product in products for path in self.read_for(product, unit)]

    def _needs_new_rules(self, path: str) -> bool:
        """cmake writes a script only for a source that it has seen."""
        tbe, top = self.files.tree.tbe, copy_of(path).partition("/")[0]
        is_main = is_source(path) and top in self.units.operators
        return is_main and not any(tbe.glob(f"dynamic/{top}*.py"))

    def _find_affecting(self, unit: str) -> set[str]:
        """The other units that can change what an operator takes from the library, or its options.

        Host code registers tiling structs under an operator's type, from any folder. And of two structs with
        one name, the library may keep either.
        """
        if is_shared(unit):
            return set()
        own = self.read_for("library", unit)
        structs = self._found_in(own, parsers.tiling_structs)
        unregistered = {name + _FIELD_SUFFIX for name in structs} - self._found_in(
            own, parsers.registered_names
        )
        found = {
            other for name in (unit, parsers.ANY, *unregistered) for other in self._named_by.get(name, ())
        }
        namesakes = {path for struct in structs for path in self._files_by_struct.get(struct, ())} - own
        return found.union(*map(self._compiled_by, namesakes)) - {unit}

    def _compiled_by(self, path: str) -> list[str]:
        """Enough units to bring a file into the library."""
        readers, owner = self._readers("library")[path], self.units.owner(path)
        return [owner] if owner in readers else readers

    def _called_by(self, unit: str) -> set[str]:
        """The units with the source of a header that this one includes. The library needs them to load."""
        sources = [] if is_shared(unit) else self.units.files(unit, Role.LIBRARY)
        headers = {path for path in self.graph.reached_from(sources) if self.units.owner(path) != unit}
        beside = (f"{os.path.splitext(header)[0]}.cpp" for header in headers)
        return {self.units.owner(path) for path in beside if path in self._readers("library")}

    @cached_property
    def _named_by(self) -> dict[str, list[str]]:
        """By an operator's unit or a field's struct: the units whose host code or cmake files name it."""
        return self._index(self._names_in, self.units.all - self.units.examples)

    def _names_in(self, unit: str) -> set[str]:
        read, names = self.read_for("library", unit), set()
        registrations = (
            (path, name) for path in read for name in self.files.parsed(path, parsers.registered_names)
        )
        for path, written in registrations:
            if named := self.units.unit_of(written) or self.units.unit_of(written.rpartition("_")[0]):
                # If the operator reads that header itself, its other readers add nothing.
                if path not in self.read_for("library", named):
                    names.add(named)
            elif _BUILT_NAME.search(written):
                names.add(parsers.ANY)
            elif written.endswith(_FIELD_SUFFIX):
                names.add(written)
            else:
                # It may be a macro, or a macro's parameter.
                own = (path for path in read if self.units.owner(path) == unit)
                names.update(
                    filter(None, map(self.units.unit_of, self._found_in(own, parsers.capitalised_words)))
                )
        words = self._found_in(self.units.files(unit, Role.RULE) if unit else (), parsers.cmake_words)
        sets_options = "add_ops_compile_options" in words
        named_types = (self.units.types.get(word, parsers.ANY * (word == "ALL")) for word in words)
        return names.union(filter(None, named_types)) if sets_options else names

    @cached_property
    def _files_by_struct(self) -> dict[str, list[str]]:
        return self._index(
            lambda path: self.files.parsed(path, parsers.tiling_structs), self._readers("library")
        )

    @cached_property
    def _configs_by_name(self) -> dict[str, list[str]]:
        def name_in(path: str) -> list[str]:
            return [re.sub(r"_(binary\.json|simplified_key\.ini)$", "", os.path.basename(path))]

        return self._index(
            name_in, (path for unit in self.units.all for path in self.units.files(unit, Role.CONFIG))
        )

    @cached_property
    def _options(self) -> list[tuple[str, Any]]:
        text = self.files.text(OPTIONS_FILE)
        try:
            return [(str(entry["name"]), entry) for entry in json.loads(text)]
        except (ValueError, TypeError, KeyError, RecursionError):
            return [(parsers.ANY, text.decode(errors="replace"))]

    def _found_in(self, paths: Iterable[str], parser: Parser) -> set[str]:
        return {word for path in paths for word in self.files.parsed(path, parser)}

    @staticmethod
    def _index(keys_of: Callable[[str], Iterable[str]], values: Iterable[str]) -> dict[str, list[str]]:
        index = defaultdict(list)
        for value in values:
            for key in keys_of(value):
                index[key].append(value)
        return dict(index)
