"""Keeps what a later build wrote to a folder from being replaced by a build that read its sources earlier.

Builds wait for workers and for the folder's lock, so they need not reach it in the order of their starts.
"""

import contextlib
import time
from collections.abc import Collection
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from farm.system.files import write_atomically


class _Times(BaseModel):
    """When each writer began to read its sources."""

    version: Literal[1] = 1
    parts: dict[str, float] = {}
    # By source: the last build that had all of it, and the parts that it had then.
    complete_builds: dict[str, tuple[float, list[str]]] = {}


class WriteOrder:
    """Call `load` and `save` while the folder is locked."""

    def __init__(self, path: Path, source: str, read_at: float) -> None:
        self._path, self._source, self._read_at = path, source, read_at
        self.load()
        known = [*self._times.parts.values(), *(at for at, _ in self._times.complete_builds.values())]
        # These come from a clock that was ahead of this one, and would hold back every build until then.
        self._misdated = {at for at in known if at > time.time()}

    def load(self) -> None:
        self._times = _Times()
        with contextlib.suppress(OSError, ValidationError):
            self._times = _Times.model_validate_json(self._path.read_bytes())

    def save(self) -> None:
        write_atomically(self._path, self._times.model_dump_json().encode())

    def has_later(self, part: str) -> bool:
        return self._is_later(self._times.parts.get(part, 0))

    def was_dropped_later(self, part: str) -> bool:
        """Whether a later build has found that the source no longer has this part."""
        read_at, parts = self._times.complete_builds.get(self._source, (0, []))
        return self._is_later(read_at) and part not in parts

    def note(self, part: str) -> None:
        self._times.parts[part] = self._read_at

    def note_complete(self, parts: Collection[str]) -> None:
        if not self._is_later(self._times.complete_builds.get(self._source, (0, []))[0]):
            self._times.complete_builds[self._source] = self._read_at, sorted(parts)

    def _is_later(self, at: float) -> bool:
        return at > self._read_at and at not in self._misdated
