"""Compares the kernels, lists and indexes of two output roots."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from farm.action import digest_of
from farm.cann.names import INDEX_NAME
from farm.cann.socs import CHIPS
from farm.errors import InputError

DifferenceKind = Literal["kernel", "object", "list", "index"]

_INVALID = object()
_ABSENT: Any = object()
_SHOWN_LENGTH = 100


@dataclass(frozen=True)
class Difference:
    """`a` and `b` say what either root has at `path`, or in one `field` of that file."""

    kind: DifferenceKind
    path: str
    field: str | None
    a: str
    b: str


def compare_roots(a: Path, b: Path) -> list[Difference]:
    """Logs, command lists and dumps are not compared."""
    socs = _socs(a) | _socs(b)
    in_a, in_b = _files(a, socs), _files(b, socs)
    only_a, only_b = in_a - in_b, in_b - in_a
    differences: list[Difference] = []
    for path in sorted(in_a | in_b):
        if path in in_a and path in in_b:
            differences += _file_differences(a, b, path)
        elif not _goes_with_its_json(path, only_a if path in in_a else only_b):
            sides = ("present", "absent") if path in in_a else ("absent", "present")
            differences.append(Difference(kind_of_file(path), path, None, *sides))
    return differences


def _socs(root: Path) -> set[str]:
    listed = {path.name for path in root.glob("config/*") if path.is_dir()}
    if socs := listed | {soc for soc in CHIPS if (root / soc).is_dir()}:
        return socs
    raise InputError(
        f"{root} is not an output root: it has no <soc>/ or config/<soc>/. "
        "Name a folder such as build/binary/ascend910b/bin."
    )


def _files(root: Path, socs: set[str]) -> set[str]:
    folders = [folder / soc for folder in (root, root / "config") for soc in socs]
    return {str(path.relative_to(root)) for folder in folders for path in folder.rglob("*") if path.is_file()}


def _goes_with_its_json(path: str, lone: set[str]) -> bool:
    """A kernel that is missing as a whole is one difference, not two."""
    return path.endswith(".o") and f"{path.removesuffix('.o')}.json" in lone


def kind_of_file(path: str) -> DifferenceKind:
    if path.startswith("config/"):
        return "index" if path.endswith(f"/{INDEX_NAME}") else "list"
    return "kernel" if path.endswith(".json") else "object"


def _file_differences(a: Path, b: Path, path: str) -> list[Difference]:
    try:
        ours, theirs = (a / path).read_bytes(), (b / path).read_bytes()
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from None
    if ours == theirs:
        return []
    kind = kind_of_file(path)
    if kind == "object":
        return [Difference(kind, path, None, _size_and_digest(ours), _size_and_digest(theirs))]
    values = [_parsed(ours), _parsed(theirs)]
    if _INVALID in values:
        sides = ("not valid JSON" if value is _INVALID else "valid JSON" for value in values)
        return [Difference(kind, path, None, *sides)]
    fields = [Difference(kind, path, *found) for found in field_differences(values[0], values[1])]
    return fields or [
        Difference(kind, path, "order or spacing", _size_and_digest(ours), _size_and_digest(theirs))
    ]


def _parsed(data: bytes) -> object:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return _INVALID


def _size_and_digest(data: bytes) -> str:
    return f"{len(data):,} bytes with sha256 {digest_of(data)[:12]}"


def field_differences(ours: Any, theirs: Any, field: str = "") -> Iterator[tuple[str, str, str]]:
    """Each field that differs, with a short text of either side's value."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for key in ours | theirs:
            inner = f"{field}.{key}" if field else key
            yield from field_differences(ours.get(key, _ABSENT), theirs.get(key, _ABSENT), inner)
    elif isinstance(ours, list) and isinstance(theirs, list):
        left, right = _labelled(ours), _labelled(theirs)
        for label in left | right:
            yield from field_differences(
                left.get(label, _ABSENT), right.get(label, _ABSENT), f"{field}[{label}]"
            )
    elif type(ours) is not type(theirs) or ours != theirs:
        yield field or "the top level", _shown_value(ours), _shown_value(theirs)


def _labelled(items: list[Any]) -> dict[str, Any]:
    """Pairs entries by their kernel, so that one missing entry does not shift all the rest."""
    labelled, seen = {}, Counter[str]()
    for position, item in enumerate(items):
        label = _kernel_of(item) or str(position)
        seen[label] += 1
        labelled[label if seen[label] == 1 else f"{label} #{seen[label]}"] = item
    return labelled


def _kernel_of(item: Any) -> str | None:
    match item:
        case {"jsonPath": str(path)} | {"binInfo": {"jsonFilePath": str(path)}}:
            return path.rpartition("/")[2].removesuffix(".json")
    return None


def _shown_value(value: Any) -> str:
    if value is _ABSENT:
        return "absent"
    if isinstance(value, dict):
        return "present"
    text = json.dumps(value)
    return text if len(text) <= _SHOWN_LENGTH else f"{text[:_SHOWN_LENGTH]}..."
