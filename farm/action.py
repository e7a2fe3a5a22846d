"""An action, the files that it reads, and the result of running it."""

import hashlib
import json
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BaseModel, ConfigDict, FiniteFloat, StringConstraints

# Stands for the sandbox's absolute path, so that no key and no log depends on where an action ran.
SANDBOX = "@FARM_SANDBOX@"
# Stands for the home of the toolkit that a compile runs with.
TOOLKIT = "@FARM_TOOLKIT@"
# Stands for the ids of the devices that a job was given, joined by commas.
DEVICE = "@FARM_DEVICE@"

StepKind = Literal["compile", "output_json", "job"]
# An auxiliary step takes milliseconds, and completes the work of others. So it runs beside the slots, goes on
# after a halt, and is left out of counts and history.
AUXILIARY_KINDS: tuple[StepKind, ...] = ("output_json",)


def without_host_headers(toolkit_id: str) -> str:
    return toolkit_id.partition("+")[0]


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _canonical(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()


def _stays_inside(path: str) -> str:
    if "\0" in path or not {"", ".", ".."}.isdisjoint(path.split("/")):
        raise ValueError(f"{path!r} is not a plain relative path, so it could leave its folder")
    return path


Digest = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
InnerPath = Annotated[str, AfterValidator(_stays_inside)]


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    def encode(self) -> bytes:
        return _canonical(self._given())

    def _given(self) -> dict[str, Any]:
        """Defaults are left out, so that adding a field changes no existing digest."""
        return self.model_dump(mode="json", exclude_defaults=True)


# A large build holds tens of thousands. As models they would take eight times the memory.
@dataclass(frozen=True, slots=True, kw_only=True)
class File:
    digest: Digest
    executable: bool = False


class Inputs(Frozen):
    """The files and the possibly empty folders of a sandbox. An operator's kernels share one."""

    files: dict[InnerPath, File] = {}
    folders: tuple[InnerPath, ...] = ()
    # Paths that name the same file as an earlier path. `#pragma once` and clang tell files apart by inode.
    links: dict[InnerPath, InnerPath] = {}


class CacheKeys(NamedTuple):
    """The two keys under which an action's result may be stored."""

    # For a result that never opened a watched file, and so holds whatever they contain.
    unopened: str
    exact: str

    def of(self, result: "Result") -> str:
        return self.exact if result.opened_watched else self.unopened


class Action(Frozen):
    """All that decides what a step makes, and nothing else. Its digest is its cache key."""

    kind: StepKind
    name: str
    args: tuple[str, ...]
    inputs: Digest
    # Small files, given by their text. SANDBOX is replaced in these, in `args` and in `env`.
    texts: dict[InnerPath, str] = {}
    # Inputs that matter only if they are opened: the tiling library.
    watched: dict[InnerPath, Digest] = {}
    env: dict[str, str] = {}
    cwd: InnerPath | None = None
    # Globs, relative to the sandbox. A compile's object and JSON are collected without being named.
    outputs: tuple[InnerPath, ...] = ()
    toolkit: str = ""
    # A command whose output, on the worker, joins the key.
    fingerprint: tuple[str, ...] = ()
    # Further named ingredients of the key, such as the version of the rules that a worker applies.
    notes: dict[str, str] = {}

    @property
    def key(self) -> str:
        return digest_of(self.encode())

    @property
    def cache_keys(self) -> CacheKeys:
        given = self._given()
        blanked = given | {"watched": dict.fromkeys(self.watched, "")} if self.watched else given
        return CacheKeys(digest_of(_canonical(blanked)), digest_of(_canonical(given)))

    def with_note(self, name: str, value: str) -> "Action":
        return self.model_copy(update={"notes": {**self.notes, name: value}})


class TilingKeyCounts(Frozen):
    """The tiling keys that a kernel has asked for so far. It may ask for several batches."""

    total: int = 0
    cached: int = 0
    # By worker. Those of an earlier attempt in the same build count too.
    built: dict[str, int] = {}
    # The workers that had built the cached ones.
    cached_from: tuple[str, ...] = ()
    # How often one was started again, because it was killed, failed on another host, or was overdue.
    repeated: int = 0
    # What the built ones took, and what the cached ones took when they were built.
    built_seconds: float = 0
    cached_seconds: float = 0
    # The part of `built_seconds` that belongs to earlier attempts.
    earlier_seconds: float = 0
    # What asc_opc took by itself, without the keys.
    front_end_seconds: float = 0
    # The longest key of each batch, added up. No number of slots makes the keys quicker than this.
    longest_seconds: float = 0
    # A path outside the sandbox and the toolkit, which has kept keys on the kernel's own worker.
    outside_path: str = ""

    @property
    def done(self) -> int:
        return self.cached + sum(self.built.values())

    @property
    def left(self) -> int:
        return self.total - self.done

    @property
    def mean_seconds(self) -> float:
        return (self.built_seconds + self.cached_seconds) / (self.done or 1)


class Result(Frozen):
    """What a successful action made. Failures have no result."""

    action: Digest
    outputs: dict[InnerPath, File]
    log: Digest
    opened_watched: bool
    worker: str
    # Of a kernel: what it takes on one slot, with none of its tiling keys cached.
    seconds: float
    memory: int
    # The size of its object files. Releases before 0.3 did not note it.
    object_bytes: int = 0
    tiling_keys: TilingKeyCounts | None = None
    # The name of the pack that has its tiling keys in a bucket.
    key_pack: Digest | None = None
    # Evictions void it by this time. It counts as made when its build had last read them.
    made_at: FiniteFloat = 0
    # By worker, that time of its oldest tiling key that came from a cache. A void key voids the result too.
    keys_made_at: dict[str, FiniteFloat] = {}

    @property
    def makers(self) -> set[str]:
        """Each worker that has made a part of it. An empty name stands for those that are not known."""
        keys = self.tiling_keys or TilingKeyCounts()
        return {self.worker, *keys.built, *(keys.cached_from or [""] if keys.cached else [])}

    @property
    def blobs(self) -> list[str]:
        return [self.log, *(file.digest for file in self.outputs.values())]
