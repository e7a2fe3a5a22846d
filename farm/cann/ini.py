"""Reads ini files as upstream writes them: with comments anywhere, repeats, and sometimes no section."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from farm.cann.parsing import read_text
from farm.errors import InputError

Ini = dict[str, dict[str, str]]
T = TypeVar("T")

NO_SECTION = ""
_COMMENT = re.compile(r"[;#].*")


def read_ini(path: Path, warnings: list[str]) -> Ini:
    """Values by section and key; of repeats, the last wins. A line that sets nothing is a warning."""
    # Only comments are ever outside ASCII, so their encoding does not matter.
    text = _COMMENT.sub("", read_text(path, errors="replace"))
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
