"""What farm knows of how it prepared a tree: the sources, options and targets that it used.

The record lies in build/tbe, so whatever clears the generated files clears it too.
"""

import contextlib
import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from farm.cann.compiler.debug_flags import CACHE_OPTIONS
from farm.cann.tree import Tree
from farm.system.files import (
    Stamp,
    digest_of_file,
    is_settled,
    modified_at,
    stamp,
    write_atomically,
)
from farm.system.git import Change

VERSION = 1
RECORD_NAME = ".farm-prepared.json"
# These decide which operators are generated, and with which options.
SELECTING_OPTIONS = ("ASCEND_COMPUTE_UNIT", "ASCEND_OP_NAME", "ASCEND_COMPILE_OPS", "ENABLE_EXPERIMENTAL")
# By path: a stamp that vouches for the digest, if the file had one yet, and the digest.
Digests = dict[str, tuple[list[int] | None, str]]
# It differs from every digest, so the file counts as changed.
UNKNOWN = None, "unknown"


@dataclass
class PrepareRecord:
    """Plain JSON, since a name that is not UTF-8 must come back as it was."""

    version: int = VERSION
    # It is finished once the targets have all been built after configuring.
    stage: Literal["configuring", "building", "finished"] = "configuring"
    sources: Digests = field(default_factory=dict)
    # The latest ctime among them, which tells the time by the clock of the tree's file system.
    latest_change: int = 0
    targets: list[str] = field(default_factory=list)
    cmake_args: list[str] = field(default_factory=list)
    cache: dict[str, str] = field(default_factory=dict)
    # These tell whether somebody has made the tiling library or the ops-info again since.
    library: list[int] = field(default_factory=list)
    ops_info: int = 0
    # Files that were unmatched even in a tree made from nothing, as in a fork that copies other folders.
    unmatched: list[str] = field(default_factory=list)

    def describes(self, tree: Tree) -> bool:
        return self.stage != "finished" or self.ops_info == ops_info_time(tree)

    def changes(self, sources: Digests) -> dict[str, Change]:
        found: dict[str, Change] = dict.fromkeys(self.sources.keys() - sources.keys(), "deleted")
        for path, (_, digest) in sources.items():
            if path not in self.sources:
                found[path] = "added"
            elif self.sources[path][1] != digest:
                found[path] = "changed"
        return found

    def changed_options(self, tree: Tree) -> set[str]:
        """The debug options are left out: they go into commands, and into nothing that is generated."""
        names = (self.cache.keys() | tree.cache.keys()) - set(CACHE_OPTIONS)
        return {name for name in names if self.cache.get(name, "") != tree.cache.get(name, "")}

    def save(self, tree: Tree) -> None:
        write_atomically(_path(tree), json.dumps(asdict(self)).encode())


def read_record(tree: Tree) -> PrepareRecord | None:
    """A damaged record, or a later release's, counts as none."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        record = PrepareRecord(**json.loads(_path(tree).read_bytes()))
        return record if record.version == VERSION else None
    return None


def drop_unfinished_record(tree: Tree) -> None:
    """For after a user's own command has prepared the tree."""
    if (record := read_record(tree)) and record.stage != "finished":
        _path(tree).unlink()


def digest_sources(tree: Tree, stamps: Mapping[str, Stamp], known: Digests) -> Digests:
    digests: Digests = {}
    for path, mark in stamps.items():
        vouching = list(mark) if mark and is_settled(mark) else None
        if vouching and path in known and known[path][0] == vouching:
            digests[path] = known[path]
        else:
            digests[path] = vouching, _digest(f"{tree.root}/{path}")
    return digests


def library_mark(tree: Tree) -> list[int]:
    return [mark.size, mark.mtime] if (mark := stamp(tree.library)) else []


def ops_info_time(tree: Tree) -> int:
    return max((modified_at(tree.ops_info(soc)) for soc in tree.configured_socs() or tree.socs()), default=0)


def _digest(path: str) -> str:
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            return digest_of_file(path)
    return ""


def _path(tree: Tree) -> Path:
    return tree.tbe / RECORD_NAME
