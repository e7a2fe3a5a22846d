"""The operators that an output root's manifest lists, and which of them should not be shipped."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from farm.publish.folder import Folder
from farm.publish.manifest import Entry, OperatorOrigin, read_entry
from farm.system.text import listed


class Published(NamedTuple):
    entry: Entry
    origin: OperatorOrigin


def published_operators(root: Path, soc: str) -> dict[str, Published]:
    """By the operator's folder."""
    entries = Folder(root).entries(f"kernels/{soc}")
    times = (read_entry(root, f"index/{soc}") or Entry()).built_at
    for folder, entry in entries.items():
        entry.read_at = max(entry.read_at, times.get(folder, 0))
    return {folder: Published(entry, entry.operator) for folder, entry in entries.items() if entry.operator}


def shipping_warnings(operators: Iterable[Published]) -> list[str]:
    by_flaw = defaultdict(list)
    for entry, origin in operators:
        if origin.is_partial or entry.flags:
            flaw = "are only a part" if origin.is_partial else f"were built with {' '.join(entry.flags)}"
            by_flaw[flaw].append(origin.type)
    return [
        f"The kernels of {', '.join(sorted(types))} {flaw}. Build them again before you ship them."
        for flaw, types in by_flaw.items()
    ]


def describe_toolkits(operators: Iterable[Published]) -> str:
    """Names the operators of each toolkit. It is empty unless there are several."""
    types = defaultdict(list)
    for entry, origin in operators:
        if entry.toolkit:
            types[entry.toolkit].append(origin.type)
    parts = "; ".join(f"{toolkit} built {listed(sorted(names))}" for toolkit, names in sorted(types.items()))
    fix = "Build them all with one before you ship them."
    return f"The kernels come from different toolkits: {parts}. {fix}" if len(types) > 1 else ""
