"""Reads a tree's text and JSON files, within the limits."""

import json
import re
from itertools import accumulate
from pathlib import Path
from typing import Any

from farm.cann.limits import MAX_FILE_BYTES, MAX_NESTING
from farm.errors import InputError

_ESCAPE = re.compile(rb"\\.")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_STEPS = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))


def read_text(path: Path, errors: str = "strict") -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB.")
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
