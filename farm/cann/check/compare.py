"""Compares the kernels, lists and indexes of two output roots."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from farm.action import digest_of
from farm.cann.json_diff import field_differences
from farm.cann.names import INDEX_NAME
from farm.cann.socs import CHIPS
from farm.errors import InputError

Kind = Literal["kernel", "object", "list", "index"]

_INVALID = object()


@dataclass(frozen=True)
class Difference:
    """`a` and `b` say what either root has at `path`, or in one `field` of that file."""

    kind: Kind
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
            differences.append(Difference(_kind(path), path, None, *sides))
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


def _kind(path: str) -> Kind:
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
    kind = _kind(path)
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
