"""The fields in which two JSON values differ."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

_ABSENT: Any = object()
_SHOWN_LENGTH = 100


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
        yield field or "the top level", _shown(ours), _shown(theirs)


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


def _shown(value: Any) -> str:
    if value is _ABSENT:
        return "absent"
    if isinstance(value, dict):
        return "present"
    text = json.dumps(value)
    return text if len(text) <= _SHOWN_LENGTH else f"{text[:_SHOWN_LENGTH]}..."
