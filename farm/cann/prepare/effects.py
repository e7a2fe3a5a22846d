"""What a changed file outdates, and what an operator's kernels depend on.

Staleness and preparing ask the first, and `--changed` and an output root's notes the second. Both answers
come from `UnitReads`, so a file counts because something reads it, and never because of its folder's name.
"""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from farm.action import digest_of
from farm.cann.prepare import parsers
from farm.cann.prepare.dependencies import Dependencies
from farm.cann.prepare.option_entries import OptionEntries
from farm.cann.prepare.repository import OPTIONS_FILE, Role, copy_of, is_source, role_of
from farm.cann.prepare.source_files import SourceFiles
from farm.cann.prepare.unit_reads import Product, UnitReads, index
from farm.cann.prepare.units import SHARED, is_shared
from farm.cann.tree import BINARY_CONFIG
from farm.system.git import Change

_CONFIG_ENDING = re.compile(r"_(binary\.json|simplified_key\.ini)$")


class Outdated(NamedTuple):
    """The units whose products a change outdates. SHARED stands for all. Copies are simply compared."""

    generated: set[str]
    library: set[str]
    # cmake lists the library's sources only when it configures.
    changes_source_list: bool


class Effects:
    def __init__(self, files: SourceFiles, compiled: Mapping[str, Sequence[str]]) -> None:
        self.reads = reads = UnitReads(files, compiled)
        self.files, self.units = files, reads.units
        self.options = OptionEntries(files, self.units)
        self._dependencies = Dependencies(reads)
        self.needed_for = self._dependencies.needed_for

    @cached_property
    def library_files(self) -> set[str]:
        return set(self.reads.readers("library"))

    @cached_property
    def host_files(self) -> set[str]:
        """All that goes into the library or the generated files."""
        return {*self.library_files, *self.reads.readers("generated")}

    def outdated_by(self, path: str, how: Change) -> Outdated:
        role = role_of(path)
        generated = set(self.reads.readers("generated").get(path, ()))
        # Whether there is a binary JSON decides between copying and generating one.
        is_binary_json = role is Role.CONFIG and path.endswith("_binary.json")
        if how != "changed" and (is_binary_json or (role is Role.KERNEL and self._needs_new_rules(path))):
            generated.add(self.units.owner(path))
        return Outdated(
            {SHARED if is_shared(one) else one for one in generated},
            {SHARED if is_shared(one) else one for one in self.reads.readers("library").get(path, ())},
            changes_source_list=role is Role.LIBRARY and how != "changed",
        )

    def inputs_of(self, unit: str, soc: str) -> dict[str, str]:
        """All but its kernel sources that can change an operator's kernels, with a clause that says how."""
        shared, configs = [SHARED, *self.units.common_code_of(unit)], self._configs(unit, soc)
        modes = (path for path in self.units.files(SHARED, None) if path.startswith(BINARY_CONFIG))
        others = self._dependencies.units_that_affect(unit)
        groups = {
            "": [*configs, *self._read([unit], "generated", "library")],
            ", and it affects how every operator is built": [*self._read(shared, "generated"), *modes],
            ", and all operators share that host code": self._read(shared, "library"),
            ", and it can change this operator's structs or options": self._read(
                others, "generated", "library"
            ),
        }
        binary_jsons = (path for path in configs if path.endswith("_binary.json"))
        if self.reads.found_in(binary_jsons, parsers.static_kernels):
            clause = ", and a kernel with a static shape runs the tiling code"
            groups[clause] = self._read(self.needed_for([unit]), "library")
        inputs = {path: how for how, paths in reversed(groups.items()) for path in paths}
        # Each operator has its own entries there.
        inputs.pop(OPTIONS_FILE, None)
        return inputs

    def fingerprint(self, unit: str, soc: str) -> str:
        """It changes whenever the operator's kernels may."""
        paths = sorted({*self.inputs_of(unit, soc), *self.reads.of("kernels", unit)})
        return digest_of(
            json.dumps([paths, list(map(self.files.digest, paths)), self.options.of(unit)]).encode()
        )

    def is_defined_for(self, unit: str, soc: str) -> bool:
        """Whether the operator's definition supports the SOC. True if that cannot be read."""
        definitions = self.reads.graph.reached_from(self.units.files(unit, Role.DEFINITION))
        socs = self.reads.found_in(definitions, parsers.defined_socs)
        return not (soc and socs) or not socs.isdisjoint({soc, parsers.ANY}) or bool(self._configs(unit, soc))

    def _read(self, units: Iterable[str], *products: Product) -> list[str]:
        return [path for unit in units for product in products for path in self.reads.of(product, unit)]

    def _configs(self, unit: str, soc: str) -> list[str]:
        """One folder can hold the files of several operators. With no SOC, those of all count."""
        folder = f"op_host/config/{soc}/" if soc else "op_host/config/"
        paths = {*self.units.files(unit, Role.CONFIG), *self._configs_by_name.get(unit, ())}
        return [one for path in paths if folder in path for one in (path, *self.files.links_behind(path))]

    def _needs_new_rules(self, path: str) -> bool:
        """cmake writes a script only for a source that it has seen."""
        tbe, top = self.files.tree.tbe, copy_of(path).partition("/")[0]
        is_main = is_source(path) and top in self.units.operators
        suffixes = ("", *self.files.tree.profile.op_file_suffixes)
        return is_main and not any((tbe / f"dynamic/{top}{suffix}.py").exists() for suffix in suffixes)

    @cached_property
    def _configs_by_name(self) -> dict[str, list[str]]:
        configs = (path for unit in self.units.all for path in self.units.files(unit, Role.CONFIG))
        return index(configs, lambda path: [_CONFIG_ENDING.sub("", os.path.basename(path))])
