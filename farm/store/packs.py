"""A pack is one object of a bucket that holds many entries, since a request costs more than its bytes.

It is a line of JSON that lists its members, and then their contents. Each namespace has its own kinds:

packs           an operator's or a job's results, with their small files and actions;
                the small inputs of an action; the logs and actions of a target's steps that have no result
key-packs       a kernel's tiling keys
history-packs   the history of all targets of one SOC or job file
"""

import contextlib
import itertools
import json
import os
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Annotated, Literal, NamedTuple

from pydantic import BaseModel, FiniteFloat, NonNegativeInt, StringConstraints, ValidationError

from farm.action import Action, Result, digest_of
from farm.errors import explaining
from farm.store.backend import CHUNK_BYTES, Dated, Namespace
from farm.store.reader import MissingBlob, StoreReader
from farm.store.store import Store
from farm.store.tiling_keys import read_key
from farm.system.content import SMALL_BYTES, Content, LargeContent, as_file, pieces_at, pieces_of, size_of

PACK_NAMESPACES: tuple[Namespace, ...] = ("packs", "key-packs", "history-packs")
# In a bucket, lookups ask for their loose entries only if its label says that it has some.
PACKED_NAMESPACES: tuple[Namespace, ...] = ("results", "keys", "history")
MAX_INDEX_BYTES = 64 << 20
# The rest of a pack comes in large requests. More at once would starve each other on a slow link.
_large_reads = threading.Semaphore(2)


class Member(NamedTuple):
    # Of two members with one name, the later one stays.
    made_at: float
    size: int
    content: Callable[[], Content]


Pack = dict[tuple[Namespace, str], Member]
# Gives each digest with its contents, or with None if they are gone.
Files = Callable[[Sequence[str]], Iterable[tuple[str, Content | None]]]


class FoundPack(NamedTuple):
    members: Pack
    # When it was written or last renewed, on the bucket's clock.
    written_at: float


class _Index(BaseModel):
    version: Literal[1] = 1
    members: list[
        tuple[
            Literal["results", "blobs", "keys", "history"],
            Annotated[str, StringConstraints(pattern=r"^[0-9a-f-]{2,200}$")],
            FiniteFloat,
            NonNegativeInt,
        ]
    ]


def pack_of(action: Action, *, opened_watched: bool) -> str:
    """The name of the pack with its result. It leaves out all in which an operator's kernels differ."""
    args = [arg for arg in action.args if not arg.startswith("--impl_mode=")]
    watched = action.watched if opened_watched else dict.fromkeys(action.watched, "")
    shared = [action.kind, action.inputs, action.toolkit, args, action.env, watched]
    return digest_of(json.dumps(shared, sort_keys=True).encode())


class Spool:
    """Holds members: the first megabyte in memory, and the rest in a file that has no name."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._in_memory, self._size = folder, 0, 0
        self._file: IO[bytes] | None = None

    def add(self, content: Content, made_at: float = 0) -> Member:
        if isinstance(content, bytes) and self._in_memory + len(content) <= SMALL_BYTES:
            self._in_memory += len(content)
            return Member(made_at, len(content), partial(bytes, content))
        with explaining(f"Cannot write to {self._folder}", "Make room, or set FARM_HOME to another folder."):
            if self._file is None:
                self._folder.mkdir(parents=True, exist_ok=True)
                self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115 - goes with its members
            self._file.seek(start := self._size)
            self._file.writelines(pieces_of(content))
            self._file.flush()
        self._size += (size := size_of(content))
        return Member(made_at, size, partial(_content_at, self._file, start, size))


def _content_at(file: IO[bytes], start: int, size: int) -> Content:
    if size <= SMALL_BYTES:
        return os.pread(file.fileno(), size, start)
    return LargeContent(size, lambda: pieces_at(file.fileno(), start, size))


def read_pack(
    reader: StoreReader, namespace: Namespace, name: str, found: Dated | None, folder: Path
) -> FoundPack | None:
    """`found` is its first chunk. None if it is absent or damaged."""
    if found is None or (content := reader.decode(namespace, name, found.data)) is None:
        return None
    with _large_reads if len(found.data) == CHUNK_BYTES else contextlib.nullcontext():
        try:
            return FoundPack(_members(content, Spool(folder)), found.written_at)
        except (MissingBlob, ValidationError, EOFError):
            reader.corrupt_keys.add((namespace, name))
            return None


def each_pack(
    reader: StoreReader, namespace: Namespace, names: Sequence[str], folder: Path
) -> Iterator[tuple[str, Pack | None]]:
    for name, first in zip(names, reader.backend.read(namespace, names), strict=True):
        found = read_pack(reader, namespace, name, None if first is None else Dated(first, 0), folder)
        yield name, found.members if found else None


def _members(content: Content, spool: Spool) -> Pack:
    stream = as_file(pieces_of(content))

    def pieces(size: int) -> Iterator[bytes]:
        while size:
            if not (piece := stream.read(min(size, CHUNK_BYTES))):
                raise EOFError
            size -= len(piece)
            yield piece

    members: Pack = {}
    for namespace, key, made_at, size in _Index.model_validate_json(stream.readline(MAX_INDEX_BYTES)).members:
        data = b"".join(pieces(size)) if size <= SMALL_BYTES else LargeContent(size, partial(pieces, size))
        members[namespace, key] = spool.add(data, made_at)
    # Only at its end is the checksum compared.
    if stream.read(1):
        raise EOFError
    return members


def write_pack(bucket: Store, namespace: Namespace, name: str, pack: Pack) -> None:
    listed = [[*member_name, one.made_at, one.size] for member_name, one in pack.items()]
    index = json.dumps({"version": 1, "members": listed}).encode() + b"\n"

    def pieces() -> Iterator[bytes]:
        return itertools.chain([index], *[_lazy_pieces(member) for member in pack.values()])

    size = len(index) + sum(member.size for member in pack.values())
    bucket.save(namespace, {name: b"".join(pieces()) if size <= SMALL_BYTES else LargeContent(size, pieces)})


def _lazy_pieces(member: Member) -> Iterator[bytes]:
    yield from pieces_of(member.content())


def merged(old: Pack, new: Pack) -> Pack | None:
    """None if `new` adds nothing. The files of the results that are replaced are left out."""
    later = {name: one for name, one in new.items() if name not in old or one.made_at > old[name].made_at}
    if not later:
        return None
    both = old | later | {name: one for name, one in new.items() if name[0] == "blobs"}
    losers = {name: (old if name in later else new)[name] for name in old.keys() & new.keys()}
    unused = _named_by(results_in(losers).values()) - _named_by(results_in(both).values())
    return {name: one for name, one in both.items() if name[0] != "blobs" or name[1] not in unused}


def _named_by(results: Iterable[Result]) -> set[str]:
    return {digest for result in results for digest in (result.action, *result.blobs)}


def results_in(pack: Pack) -> dict[str, Result]:
    found = {}
    for (namespace, key), member in pack.items():
        if namespace == "results" and isinstance(data := member.content(), bytes):
            with contextlib.suppress(ValidationError):
                found[key] = Result.model_validate_json(data)
    return found


def small_files_in(pack: Pack, digests: Iterable[str], sound: set[str]) -> Iterator[tuple[str, bytes]]:
    """Those of the files that it has, and that match their digests. It adds those digests to `sound`."""
    for digest in digests:
        member = pack.get(("blobs", digest))
        if member and isinstance(data := member.content(), bytes) and digest_of(data) == digest:
            sound.add(digest)
            yield digest, data


def result_pack(
    results: Mapping[str, Result], files: Files, origins: Iterable[str], spool: Spool
) -> tuple[Pack, Sequence[str]]:
    """Of those that have all their files. Also gives the digests of the large files."""
    named = {digest for result in results.values() for digest in (result.action, *result.blobs)}
    pack, large = file_members(files(sorted(named.union(origins))), spool)
    present = {*large, *(digest for _, digest in pack)}
    for key, result in results.items():
        if present.issuperset(result.blobs):
            pack["results", key] = spool.add(result.encode(), result.made_at)
    return pack, large


def key_members(store: StoreReader, names: Sequence[str], spool: Spool) -> Pack:
    """Those of the tiling keys that the store has."""
    pack: Pack = {}
    for name, content in zip(names, store.contents("keys", names), strict=True):
        with contextlib.suppress(MissingBlob):
            if content and (key := read_key((member := spool.add(content)).content())):
                pack["keys", name] = member._replace(made_at=key.facts.made_at)
    return pack


def file_members(contents: Iterable[tuple[str, Content | None]], spool: Spool) -> tuple[Pack, Sequence[str]]:
    """Also gives the digests of the large files. These stay objects of their own, which packs can share."""
    pack: Pack = {}
    large = []
    for digest, content in contents:
        if isinstance(content, bytes):
            pack["blobs", digest] = spool.add(content)
        elif content is not None:
            large.append(digest)
    return pack, large
