"""Marks that make cached entries void wherever they lie: in a store that is only read, a pack or a copy.

Each result and tiling key has a `made_at`. It is void if a mark about it has a later time.
"""

import math
import time
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Literal

from pydantic import BaseModel, FiniteFloat, ValidationError

from farm.action import Action, Result, digest_of
from farm.errors import FarmError

EVERYTHING = "all"
_WORKER = "worker:"
# Beyond this, the older half becomes one mark about everything, which voids more and never less.
MAX_MARKS = 50_000


def key_group(kernel: Action) -> str:
    """A tiling key's name is this, a hyphen and a digest. So a kernel's keys can be found, however old."""
    socs = [arg for arg in kernel.args if arg.startswith("--soc_version=")]
    return digest_of(" ".join([kernel.name, *socs]).encode())[:16]


def subject_of(action: Action) -> str:
    """A kernel with one toolkit, whatever its sources and flags are. Or a job with its command."""
    rest = [action.toolkit, *(() if action.kind == "compile" else action.args)]
    return f"{key_group(action)}-{digest_of(repr(rest).encode())[:8]}"


def worker_subject(name: str) -> str:
    return _WORKER + name


class _Saved(BaseModel):
    version: Literal[1] = 1
    times: dict[str, FiniteFloat]


class Evictions:
    """By subject, the time before which its entries are void. It never changes."""

    def __init__(self, times: Mapping[str, float] = {}) -> None:
        floor = times.get(EVERYTHING, 0)
        if len(times) > MAX_MARKS:
            floor = max(floor, sorted(times.values())[len(times) // 2])
        self.times = {subject: at for subject, at in times.items() if at > floor}
        self.times |= {EVERYTHING: floor} if floor else {}

    @classmethod
    def decode(cls, data: bytes | None, address: str) -> "Evictions":
        try:
            return cls(_Saved.model_validate_json(data or b"").times)
        except ValidationError:
            raise FarmError(
                f"The list of evictions in {address} is damaged. Run `farm cache gc` on that store."
            ) from None

    def encode(self) -> bytes:
        return _Saved(times=dict(sorted(self.times.items()))).model_dump_json().encode()

    def __or__(self, other: "Evictions") -> "Evictions":
        later = {subject: at for subject, at in other.times.items() if at > self._time_of(subject)}
        return Evictions(self.times | later) if later else self

    def includes(self, other: "Evictions") -> bool:
        return self | other is self

    def following(self, subjects: Iterable[str], made_at: float = 0) -> "Evictions":
        """New marks, as of now. They also void what was made at that time, by a clock that is ahead."""
        latest = max([made_at, *self.times.values()])
        return Evictions(dict.fromkeys(subjects, max(time.time(), math.nextafter(latest, math.inf))))

    def about(self, action: Action) -> "Evictions":
        """Those that can void its result or its tiling keys."""
        if not self.times:
            return self
        own = subject_of(action)
        return Evictions(self._general | ({own: self.times[own]} if own in self.times else {}))

    def voids(self, made_at: float, makers: Iterable[str]) -> bool:
        """For the answer of `about` or `general`. `makers` are the workers with a part in the entry."""
        own = set(map(worker_subject, makers))
        return any(
            made_at < at for subject, at in self.times.items() if subject in own or not _is_worker(subject)
        )

    def voids_result(self, result: Result) -> bool:
        """Likewise."""
        return bool(self.times) and (
            self.voids(result.made_at, result.makers)
            or any(self.voids(at, [worker]) for worker, at in result.keys_made_at.items())
        )

    def general(self) -> "Evictions":
        """Those about everything, and about workers."""
        return Evictions(self._general)

    def may_void_key(self, name: str) -> bool:
        return bool(self._general) or name.partition("-")[0] in self._groups

    def _time_of(self, subject: str) -> float:
        return max(self.times.get(subject, 0), self.times.get(EVERYTHING, 0))

    @cached_property
    def _general(self) -> dict[str, float]:
        return {one: at for one, at in self.times.items() if one == EVERYTHING or _is_worker(one)}

    @cached_property
    def _groups(self) -> set[str]:
        return {subject.partition("-")[0] for subject in self.times}


def _is_worker(subject: str) -> bool:
    return subject.startswith(_WORKER)
