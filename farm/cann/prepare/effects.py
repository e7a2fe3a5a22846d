"""Works out what a changed source outdates, besides its own copy."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import cache, cached_property

from farm.cann.prepare.repository import Role, is_header, operator_names, role_of
from farm.cann.tree import Tree
from farm.system.files import read_file
from farm.system.git import Change

# It also finds those in comments, and is many times quicker than the scan that kernels get.
_INCLUDE = re.compile(rb"""include[ \t]*["<]([^">\n]+)""")
_OPERATOR_FOLDER = re.compile(r"(.*?/)op_[a-z]+/")


class Effects:
    def __init__(self, tree: Tree, sources: Collection[str]) -> None:
        self._tree, self._sources = tree, sources
        self._included_by = cache(self._read_includes)

    def outdates_generated(self, path: str, how: Change) -> bool:
        role = role_of(path)
        if role in (Role.DEFINITION, Role.RULE):
            return True
        if role is Role.CONFIG:
            # Whether there is one decides between copying and generating it.
            return how != "changed" and path.endswith("_binary.json")
        if role is Role.KERNEL and how != "changed" and self._needs_new_rules(path):
            return True
        return self._is_read_by_definitions(path)

    def outdated_operators(self, path: str) -> set[str]:
        """Those whose generated files a source outdates. It is empty if that may be any of them."""
        return set() if self._is_read_by_definitions(path) else operator_names(self._tree, path)

    def outdates_library(self, path: str) -> bool:
        """Tiling code includes the headers in which kernels declare their structs and keys."""
        return role_of(path) is Role.LIBRARY or (is_header(path) and path in self._read_by_library)

    def host_code_with(self, path: str) -> set[str]:
        """A file and all host code that includes it, even through others. Empty if it is no host code."""
        is_read = role_of(path) in (Role.LIBRARY, Role.DEFINITION) or path in self._includers
        return _reachable([path], lambda header: self._includers.get(header, ())) if is_read else set()

    def _is_read_by_definitions(self, path: str) -> bool:
        return is_header(path) and path in self._read_by_definitions

    def _needs_new_rules(self, path: str) -> bool:
        """cmake copies the op_kernel folders that it saw, and writes scripts for the sources that it saw."""
        tbe, names = self._tree.tbe, operator_names(self._tree, path) - {"common", "inc"}
        has_folder = (self._tree.root / path.partition("op_kernel/")[0] / "op_kernel").is_dir()
        is_copied = has_folder and any((tbe / "ascendc" / name).is_dir() for name in names)
        has_script = any(any(tbe.glob(f"dynamic/{name}*.py")) for name in names)
        return bool(names) and not (is_copied and (has_script or is_header(path)))

    @cached_property
    def _read_by_definitions(self) -> set[str]:
        return self._read_by(Role.DEFINITION)

    @cached_property
    def _read_by_library(self) -> set[str]:
        return self._read_by(Role.LIBRARY)

    def _read_by(self, role: Role) -> set[str]:
        return _reachable((path for path in self._sources if role_of(path) is role), self._included_by)

    @cached_property
    def _includers(self) -> dict[str, list[str]]:
        includers = defaultdict(list)
        for source in sorted(self._read_by_definitions | self._read_by_library):
            for path in self._included_by(source):
                includers[path].append(source)
        return includers

    def _read_includes(self, source: str) -> list[str]:
        with contextlib.suppress(OSError):
            names = map(os.fsdecode, _INCLUDE.findall(read_file(f"{self._tree.root}/{source}")))
            return [path for name in names for path in self._meant_by(name, source)]
        return []

    def _meant_by(self, name: str, includer: str) -> list[str]:
        """Host code has its own search folders, so any path that ends so counts, its operator's first."""
        ending = "/" + re.sub(r"^(\.\./)+", "", os.path.normpath(name))
        paths = [
            path for path in self._by_name.get(os.path.basename(name), ()) if f"/{path}".endswith(ending)
        ]
        folder = _OPERATOR_FOLDER.match(includer)
        return [path for path in paths if folder and path.startswith(folder[1])] or paths

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        by_name = defaultdict(list)
        for path in self._sources:
            by_name[os.path.basename(path)].append(path)
        return by_name


def _reachable(starts: Iterable[str], leads_to: Callable[[str], Iterable[str]]) -> set[str]:
    pending = list(starts)
    reached = set(pending)
    while pending:
        found = set(leads_to(pending.pop())) - reached
        reached |= found
        pending += found
    return reached
