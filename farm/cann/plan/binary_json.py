"""Reads a binary JSON, and cuts it into one-kernel inputs for the compiler."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from farm.cann.names import name_clashes, name_problem
from farm.cann.parsing import MAX_KERNELS_PER_OPERATOR, read_json
from farm.cann.plan.binary_schema import schema_problems
from farm.cann.plan.hashed_name import core_type, hashed_name
from farm.errors import InputError

_compact = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class InvalidKernels(InputError):
    """All that is wrong with one file. The message gives the first fault."""

    def __init__(self, path: Path, problems: Sequence[str]) -> None:
        self.problems = [f"{path}: {problem}" for problem in problems]
        more = f" There are {len(problems) - 1} more; `farm check` lists them." if len(problems) > 1 else ""
        super().__init__(self.problems[0] + more)


@dataclass(frozen=True)
class BinaryJson:
    path: Path
    top_level: dict[str, Any]

    @property
    def op_type(self) -> str:
        return str(self.top_level["op_type"])

    @property
    def entries(self) -> list[dict[str, Any]]:
        return list(self.top_level["op_list"])

    def kernel_names(self, soc: str, suffix: str, impl_mode: str | None) -> list[str]:
        return [
            hashed_name(self.op_type, entry, core_type(soc), impl_mode)
            if entry.get("bin_filename") is None
            else entry["bin_filename"] + suffix
            for entry in self.entries
        ]

    def documents(self, names: Sequence[str]) -> list[str]:
        """The compiler's input for each entry, under these names."""
        return [
            _compact(self.top_level | {"op_list": [entry | {"bin_filename": name}]})
            for entry, name in zip(self.entries, names, strict=True)
        ]

    def check_names(self, names_by_mode: Sequence[Sequence[str]]) -> None:
        kernels = [(name, f"op_list[{at}]") for names in names_by_mode for at, name in enumerate(names)]
        problems = [
            f"{at}.bin_filename: {problem}" for name, at in kernels if (problem := name_problem(name))
        ]
        if problems := problems + list(name_clashes(kernels)):
            raise InvalidKernels(self.path, problems)


def read_binary_json(path: Path) -> BinaryJson:
    document = read_json(path)
    if isinstance(document, dict) and isinstance(document.get("op_list"), list):
        check_kernel_count(len(document["op_list"]), path)
    if problems := schema_problems(document):
        raise InvalidKernels(path, problems)
    # Upstream's shards reorder the top-level keys and drop comments, and must still share cache entries.
    return BinaryJson(path, {key: document[key] for key in sorted(document) if not key.startswith("_")})


def check_kernel_count(count: int, where: Path | str) -> None:
    if count > MAX_KERNELS_PER_OPERATOR:
        raise InputError(
            f"{where} gives {count:,} kernels; the limit is {MAX_KERNELS_PER_OPERATOR:,} for one operator."
        )
