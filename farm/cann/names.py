"""How operators, kernels and the parts of a compile's sandbox are named, and which names are allowed."""

import re
from collections.abc import Iterable, Iterator

from farm.errors import InputError

# This limit is the compiler's own.
MAX_NAME_LENGTH = 200
DETERMINISTIC = "_deterministic"
INDEX_NAME = "binary_info_config.json"

_NAME = re.compile(rf"[A-Za-z0-9_]{{1,{MAX_NAME_LENGTH}}}")
_WORD_START = re.compile(r"(?<=^.)(?=[A-Z])|(?<=[a-z])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])")
ENTRY_FILE = "kernel.json"
OUTPUT_FOLDER = "out"
# The compiler's working folder, where it leaves its dumps.
WORK_FOLDER = "work"
LIST_FILE = "list.json"


def snake_case(op_type: str) -> str:
    return _WORD_START.sub("_", op_type).lower()


def name_problem(name: str) -> str | None:
    """The compiler's rule for kernel names. It also keeps any name inside its folder."""
    if _NAME.fullmatch(name):
        return None
    return (
        f"{name[: MAX_NAME_LENGTH + 20]!r} is not a valid name. "
        f"Use 1 to {MAX_NAME_LENGTH} letters, digits and underscores."
    )


def checked_name(name: str, where: str) -> str:
    if problem := name_problem(name):
        raise InputError(f"{where}: {problem}")
    return name


def checked_list_name(name: str, where: str) -> str:
    if f"{name}.json" == INDEX_NAME:
        raise InputError(f"{where}: a list named {INDEX_NAME} would replace the index. Rename it.")
    return checked_name(name, where)


def name_clashes(kernels: Iterable[tuple[str, str]]) -> Iterator[str]:
    """A sentence for each of the (name, where it is defined) pairs that would overwrite another's files."""
    seen: dict[str, str] = {}
    for name, where in kernels:
        if name in seen:
            yield f"{seen[name]} and {where} are both named {name}. Give each its own bin_filename."
        seen.setdefault(name, where)
    for name, where in seen.items():
        if other := seen.get(name + DETERMINISTIC):
            yield f"{other} is named like the deterministic variant of {where}, {name}. Rename one of them."
