"""Checks the files that a compile left, since the compiler's exit status cannot be trusted."""

import json
import os
from pathlib import Path

from farm.cann.names import DETERMINISTIC
from farm.system.files import digest_of_file, read_file

_SUFFIXES = (".json", ".o")


def kernel_problem(folder: Path, name: str) -> str | None:
    """One sentence on what is wrong with the kernel's files, or None if they are sound."""
    return next(filter(None, (_pair_problem(folder, stem) for stem in _stems(folder, name))), None)


def built_files(folder: Path, name: str) -> list[Path]:
    return [folder / (stem + suffix) for stem in _stems(folder, name) for suffix in _SUFFIXES]


def _stems(folder: Path, name: str) -> list[str]:
    variant = name + DETERMINISTIC
    has_variant = any(os.path.exists(f"{folder}/{variant}{suffix}") for suffix in _SUFFIXES)
    return [name, variant] if has_variant else [name]


def _pair_problem(folder: Path, stem: str) -> str | None:
    try:
        text = read_file(folder / (name := f"{stem}.json"))
        digest = digest_of_file(folder / (name := f"{stem}.o"))
    except FileNotFoundError:
        return f"{name} is missing."
    except OSError as error:
        return f"{name} cannot be read: {error.strerror}."
    try:
        described = json.loads(text)
    except (ValueError, RecursionError):
        return f"{stem}.json is not valid JSON."
    if not isinstance(described, dict) or not isinstance(described.get("supportInfo"), dict):
        return f"{stem}.json has no supportInfo."
    if described.get("binFileName") != stem:
        return f"{stem}.json describes another kernel: its binFileName is {described.get('binFileName')!r}."
    if described.get("sha256") != digest:
        return f"{stem}.o does not match the sha256 in its JSON."
    return None
