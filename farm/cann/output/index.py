"""The index of an output root, through which the runtime finds a kernel."""

import json
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from farm.cann.output.index_types import IndexTypes
from farm.system.files import read_file

Item = dict[str, Any]

_CORE_TYPES = {"MIX": 0, "AiCore": 1, "VectorCore": 2, "MIX_AICORE": 3, "MIX_VECTOR_CORE": 4, "MIX_AIV": 4}
_UNUSABLE = (OSError, ValueError, RecursionError, LookupError, TypeError, AttributeError)


@dataclass(frozen=True)
class Index:
    """`data` is None if no type remains, and then there must be no index file."""

    data: bytes | None
    # About files that are left out, or are there twice.
    warnings: list[str]
    # Each operator that is dropped or misfiled, with a sentence that says why.
    faults: list[tuple[str, str]]


def build_index(
    output_root: Path, soc: str, skip_folders: Collection[str] = (), types: Mapping[str, str] = {}
) -> Index:
    """Indexes every kernel of the root. `types` gives the operator of a folder, to word the warnings."""
    index_types, warnings = IndexTypes(soc), []
    items: dict[str, list[Item]] = {}
    first_paths: dict[str, str] = {}
    for path in _kernel_paths(output_root, soc, skip_folders):
        try:
            described = _load(f"{output_root}/{path}")
            if isinstance(described, dict) and described.keys() >= {"binFileName", "supportInfo"}:
                item, operator = _item(path, described), types.get(_folder(path)) or _operator(described)
                if not os.path.exists(f"{output_root}/{item['binPath']}"):
                    warnings.append(f"{output_root / path} is left out of the index: its object is missing.")
                    continue
                if (first := first_paths.setdefault(described["binFileName"], path)) != path:
                    warnings.append(f"The index has one kernel twice: {first} and {path}. Move one away.")
                name = index_types.add(described["binFileName"], operator, described["supportInfo"])
                items.setdefault(name, []).append(item)
        except _UNUSABLE as error:
            warnings.append(f"{output_root / path} is left out of the index: it is unreadable ({error}).")
    members = []
    for name, filed in sorted(index_types.types.items()):
        if not filed.drop_reason:
            binaries = _with_aliases(items.pop(name), output_root / "config" / soc, warnings)
            members.append(_member(name, filed.heading() | {"binaryList": binaries}))
    return Index(b"{\n%s\n}" % b",\n".join(members) if members else None, warnings, index_types.warnings())


def _kernel_paths(output_root: Path, soc: str, skip_folders: Collection[str]) -> list[str]:
    paths: list[str] = []
    for folder, _, names in os.walk(output_root / soc):
        relative = os.path.relpath(folder, output_root)
        paths += (f"{relative}/{name}" for name in names if name.endswith(".json"))
    return sorted(
        path
        for path in paths
        if not (path.endswith("_relocatable.json") or "fusion_ops" in path or _folder(path) in skip_folders)
    )


def _folder(path: str) -> str:
    return path.split("/")[1]


def _load(path: str | Path) -> Any:
    return json.loads(read_file(path))


def _operator(described: Mapping[str, Any]) -> str:
    keys = described["supportInfo"].get("simplifiedKey")
    return str(keys[0].partition("/")[0] if keys else described["binFileName"].partition("_")[0])


def _item(path: str, described: Mapping[str, Any]) -> Item:
    core_type = _CORE_TYPES.get(described.get("coreType", ""), -1)
    item = {"coreType": core_type, "simplifiedKey": described["supportInfo"].get("simplifiedKey")}
    if core_type == _CORE_TYPES["MIX"] and described.get("taskRation") == "tilingKey":
        item["multiKernelType"] = 1
    binary = described["binFileName"] + described.get("binFileSuffix", ".o")
    return item | {"binPath": f"{path.rpartition('/')[0]}/{binary}", "jsonPath": path}


def _with_aliases(items: list[Item], lists: Path, warnings: list[str]) -> list[Item]:
    listing = lists / f"{_folder(items[0]['jsonPath'])}.json"
    try:
        aliases = _aliases(items, _load(listing)["binList"])
    except FileNotFoundError:
        aliases = []
    except _UNUSABLE as error:
        warnings.append(f"Any aliases in {listing} are left out of the index: it is unreadable ({error}).")
        aliases = []
    return sorted(items + aliases, key=lambda item: item["binPath"])


def _aliases(items: list[Item], entries: list[dict[str, Any]]) -> list[Item]:
    if len(entries) == len(items):
        return []
    by_path = {item["jsonPath"]: item for item in items}
    return [
        item | {"simplifiedKey": entry["simplifiedKey"]}
        for entry in reversed(entries)
        if (item := by_path.get(entry["binInfo"]["jsonFilePath"]))
        and entry["simplifiedKey"] != item["simplifiedKey"]
    ]


def _member(name: str, value: Mapping[str, Any]) -> bytes:
    """One type's lines of the index. Encoding all types at once takes several times the memory."""
    return json.dumps({name: value}, indent=2).removeprefix("{\n").removesuffix("\n}").encode()
