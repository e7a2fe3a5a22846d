"""The output-json step: an operator's list, made from its kernels' JSON."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from farm.cann.names import DETERMINISTIC
from farm.cann.output.aliases import alias

# Lists are cached under this, so raise it with any change to their bytes.
RULES_VERSION = "1"


def operator_list(
    op_type: str, soc: str, folder: str, kernels: Sequence[str], files: Mapping[str, bytes]
) -> bytes:
    """`files` holds each kernel's JSON by file name. Raises ValueError if one is missing or unusable."""
    entries: list[dict[str, Any]] = []
    for kernel in kernels:
        variant = f"{kernel}{DETERMINISTIC}.json"
        for name in [f"{kernel}.json", variant] if variant in files else [f"{kernel}.json"]:
            entry = _support_info(name, files) | {"binInfo": {"jsonFilePath": f"{soc}/{folder}/{name}"}}
            try:
                entries += filter(None, (entry, alias(op_type, soc, kernel, entry)))
            except (LookupError, TypeError, AttributeError) as error:
                raise ValueError(f"{name} has a malformed supportInfo ({error!r}).") from None
    return json.dumps({"binList": entries}, indent=2).encode()


def _support_info(name: str, files: Mapping[str, bytes]) -> dict[str, Any]:
    if name not in files:
        raise ValueError(f"{name} is missing.")
    try:
        described = json.loads(files[name])
    except (ValueError, RecursionError):
        raise ValueError(f"{name} is not valid JSON.") from None
    support = described.get("supportInfo") if isinstance(described, dict) else None
    if not isinstance(support, dict):
        raise ValueError(f"{name} has no supportInfo.")
    return support
