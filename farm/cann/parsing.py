"""Reads a tree's text, JSON and ini files, within limits that are far above real use."""

import json
import re
from collections.abc import Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar

from farm.errors import InputError

MAX_TEXT_BYTES = 32 << 20
MAX_NESTING = 32
MAX_KERNELS_PER_OPERATOR = 10_000

_ESCAPE = re.compile(rb"\\.")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_STEPS = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))
Ini = dict[str, dict[str, str]]
T = TypeVar("T")

NO_SECTION = ""
_INI_COMMENT = re.compile(r"[;#].*")


def read_text(path: Path, errors: str = "strict") -> str:
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB.")
        return path.read_text(encoding="utf-8-sig", errors=errors)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (at byte {error.start}). Save it as UTF-8.") from None


def read_json(path: Path) -> Any:
    text = read_text(path)
    if _nests_too_deep(text):
        raise InputError(f"{path} nests lists and objects deeper than the limit of {MAX_NESTING}.")
    try:
        return json.loads(text)
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None


def _nests_too_deep(text: str) -> bool:
    """Counts brackets outside strings. A walk over the parsed value takes several times as long."""
    structure = _ESCAPE.sub(b"", text.encode()).translate(None, _NOT_STRUCTURE).replace(b'""', b"")
    brackets = b"".join(structure.split(b'"')[::2])
    return any(depth > MAX_NESTING for depth in accumulate(map(_STEPS.__getitem__, brackets)))


def read_ini(path: Path, warnings: list[str]) -> Ini:
    """Values by section and key; of repeats, the last wins. A line that sets nothing is a warning."""
    # Only comments are ever outside ASCII, so their encoding does not matter.
    text = _INI_COMMENT.sub("", read_text(path, errors="replace"))
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    sections: Ini = {}
    section = NO_SECTION
    for number, line in enumerate(map(str.strip, text.split("\n")), start=1):
        key, equals, value = line.partition("=")
        if line.startswith("[") and line.endswith("]"):
            section = line[1:-1].strip()
            sections.setdefault(section, {})
        elif equals:
            sections.setdefault(section, {})[key.strip()] = value.strip()
        elif line:
            warnings.append(f"{path}:{number}: {line[:60]!r} is ignored; write [Section] or key=value.")
    return sections


def look_up(values: Mapping[str, T], name: str, where: Path | str, warnings: list[str]) -> T | None:
    """Upstream ignores a key or section in the wrong letter case. So must we, but not in silence."""
    if name not in values:
        lower = name.lower()
        near = (written for written in values if written.lower() == lower)
        warnings += (f"{where}: {written} is ignored; write it as {name}." for written in near)
    return values.get(name)
