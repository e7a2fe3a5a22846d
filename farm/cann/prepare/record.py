"""What farm knows of how it prepared a tree: the sources, toolkit, options and targets that it used.

The record lies in build/tbe, so whatever clears the generated files clears it too.
"""

import contextlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from farm.cann.compiler.debug_flags import CACHE_OPTIONS
from farm.cann.tree import Tree
from farm.system.files import modified_at, stamp, write_atomically

VERSION = 2
RECORD_NAME = ".farm-prepared.json"
# These decide which operators are generated, and with which options.
SELECTING_OPTIONS = ("ASCEND_COMPUTE_UNIT", "ASCEND_OP_NAME", "ASCEND_COMPILE_OPS", "ENABLE_EXPERIMENTAL")
# It differs from every digest, so the file counts as changed.
UNKNOWN = "unknown"


@dataclass
class PrepareRecord:
    """Plain JSON, since a name that is not UTF-8 must come back as it was. Paths start at the tree's root."""

    version: int = VERSION
    # It is finished once the targets have all been built after configuring.
    stage: Literal["configuring", "building", "finished"] = "configuring"
    # Programs were started and have not ended by themselves, so a file may be half written.
    is_cut_short: bool = False
    # The units for which the library last failed to build. None for the whole tree.
    failed_for: list[str] | None = None
    # Each file's digest when cmake or make last ran.
    sources: dict[str, str] = field(default_factory=dict)
    # The latest ctime among them, which tells the time by the clock of the tree's file system.
    latest_change: int = 0
    # The first digest of each file that has had another since.
    edited: dict[str, str] = field(default_factory=dict)
    # By unit: a file that called for configuring while other operators were selected.
    pending: dict[str, str] = field(default_factory=dict)
    # By host source: what the compiler read for it, beyond what farm finds itself.
    compiled: dict[str, list[str]] = field(default_factory=dict)
    # The units that users selected, the latest first. None for the whole tree.
    selection: list[str] | None = None
    toolkit: str = ""
    targets: list[str] = field(default_factory=list)
    cmake_args: list[str] = field(default_factory=list)
    cache: dict[str, str] = field(default_factory=dict)
    # These tell whether somebody has made the tiling library or the ops-info again, or deleted a script.
    # The first is empty from the start of a build of the library until it succeeds.
    library: list[int] = field(default_factory=list)
    ops_info: int = 0
    generated: list[str] = field(default_factory=list)
    # Whether the targets write upstream's list of compile commands.
    has_commands: bool = False
    # Copies that did not match even in a tree made from nothing, as in a fork that copies other folders.
    unmatched: list[str] = field(default_factory=list)

    @property
    def is_finished(self) -> bool:
        return self.stage == "finished"

    def describes(self, tree: Tree) -> bool:
        return not self.is_finished or self.ops_info == ops_info_time(tree)

    def changed_options(self, tree: Tree) -> set[str]:
        """The debug options are left out: they go into commands, and into nothing that is generated."""
        names = (self.cache.keys() | tree.cache.keys()) - set(CACHE_OPTIONS)
        return {name for name in names if self.cache.get(name, "") != tree.cache.get(name, "")}

    def save(self, tree: Tree) -> None:
        write_atomically(_path(tree), json.dumps(vars(self)).encode())


def read_record(tree: Tree) -> PrepareRecord | None:
    """A damaged record, or a later release's, counts as none."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        record = PrepareRecord(**json.loads(_path(tree).read_bytes()))
        if record.version == 1:
            # It has only some of the sources. Without any, file times decide until the tree is configured.
            record.version, record.sources = VERSION, {}
        return record if record.version == VERSION else None
    return None


def saved_at(tree: Tree) -> int:
    return modified_at(_path(tree))


def drop_unfinished_record(tree: Tree) -> None:
    """For after a user's own command has prepared the tree."""
    if (record := read_record(tree)) and not record.is_finished:
        _path(tree).unlink()


def library_mark(tree: Tree) -> list[int]:
    return [mark.size, mark.mtime] if (mark := stamp(tree.library)) else [0, 0]


def ops_info_time(tree: Tree) -> int:
    return max((modified_at(tree.ops_info(soc)) for soc in tree.configured_socs() or tree.socs()), default=0)


def _path(tree: Tree) -> Path:
    return tree.tbe / RECORD_NAME
