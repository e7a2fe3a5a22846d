"""The operators that a tree declares for a SOC, and where their files are."""

import os
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from farm.cann.names import snake_case
from farm.cann.parsing import NO_SECTION, look_up, read_ini
from farm.cann.tree import Tree

DYNAMIC_FLAG = "dynamicShapeSupport.flag"


@dataclass(frozen=True)
class Declaration:
    """An operator's section of the ops-info file, with the names that follow from it."""

    type: str
    op_file: str
    function: str
    name: str
    folder: str
    list_name: str

    def matches(self, pattern: str) -> bool:
        return any(fnmatchcase(word.lower(), pattern.lower()) for word in (self.type, self.name))


class OpsInfo:
    def __init__(self, tree: Tree, soc: str, warnings: list[str]) -> None:
        self._tree = tree
        self._soc = soc
        self._warnings = warnings
        self.path = tree.ops_info(soc)
        self.sections = read_ini(self.path, warnings)
        self.declarations = [
            self._declaration(op_type) for op_type in self.sections if self._is_operator(op_type)
        ]

    def config_file(self, operator: Declaration, ending: str) -> Path | None:
        """cmake's copy of one of the operator's config files, else the original."""
        copy = self._tree.tbe / f"config/{self._soc}/{operator.name}/{operator.name}{ending}"
        return copy if copy.is_file() else self._originals.get(copy.name)

    def _value(self, op_type: str, key: str) -> str:
        return look_up(self.sections[op_type], key, f"{self.path}: [{op_type}]", self._warnings) or ""

    def _is_operator(self, op_type: str) -> bool:
        flag = self._value(op_type, DYNAMIC_FLAG).lower()
        if flag not in ("true", "false", ""):
            self._warnings.append(f"{self.path}: [{op_type}] is skipped: {DYNAMIC_FLAG} is {flag}, not true.")
        return flag == "true" and op_type != NO_SECTION

    def _declaration(self, op_type: str) -> Declaration:
        profile = self._tree.profile
        op_file = self._value(op_type, "opFile.value") or snake_case(op_type)
        return Declaration(
            type=op_type,
            op_file=op_file,
            function=self._value(op_type, "opInterface.value") or snake_case(op_type),
            name=profile.operator_name(op_file),
            folder=profile.folder(op_file),
            list_name=profile.list_name(op_file),
        )

    @cached_property
    def _originals(self) -> dict[str, Path]:
        found: dict[str, Path] = {}
        for folder, children, _ in os.walk(self._tree.root):
            if "op_host" in children:
                for path in Path(folder, "op_host/config", self._soc).glob("*"):
                    found.setdefault(path.name, path)
            skipped = {"experimental", "op_host", "op_kernel"}
            if "op_host" in children:
                # An operator's own folders are most of a tree.
                skipped |= {"tests", "docs", "examples", "op_api", "op_graph"}
            if folder == str(self._tree.root):
                skipped.add(self._tree.build.name)
            children[:] = sorted(name for name in children if name not in skipped and name[0] != ".")
        return found
