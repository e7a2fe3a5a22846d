"""One look at a tree: its sources, what it is configured for, and what has changed since farm prepared it."""

import copy
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from farm.action import digest_of
from farm.cann.compiler.environment import toolkit_environment
from farm.cann.prepare.effects import Effects
from farm.cann.prepare.host_toolkit import HostToolkit, find_host_toolkit
from farm.cann.prepare.originals import Mismatch, Originals
from farm.cann.prepare.record import read_record
from farm.cann.prepare.source_files import EarlierFiles, SourceFiles
from farm.cann.prepare.units import is_shared
from farm.cann.tree import Tree, is_cmake_project
from farm.system.files import Stamp, is_newer
from farm.system.git import Change


class TreeState:
    def __init__(
        self, tree: Tree, home: Path, toolkit_script: Path | None = None, cmake_args: Sequence[str] = ()
    ) -> None:
        """`home` is farm's own folder."""
        self.tree, self.env, self._home = tree, toolkit_environment(toolkit_script), home
        self._cmake_args = cmake_args
        self.saved_record = record = read_record(tree)
        # None if somebody else has prepared the tree since.
        self.record = record if record and record.describes(tree) else None
        self.has_source_digests = bool(self.record and self.record.sources)
        self.look_at_copies()
        self._look_at_sources(tree)

    def with_options(self, cache: Mapping[str, str]) -> "TreeState":
        """With the sources that the tree has under these cmake options, some of which decide that."""
        state = copy.copy(self)
        for name in ("digests", "changes", "effects_of_changes"):
            vars(state).pop(name, None)
        state._look_at_sources(replace(self.tree, cache=cache))
        return state

    def look_at_copies(self) -> None:
        self.originals = Originals(self.tree, judges_every_folder=self.has_source_digests)

    def _look_at_sources(self, tree: Tree) -> None:
        self.files = SourceFiles(tree, self._home / "sources")
        self.effects = Effects(self.files, self.saved_record.compiled if self.saved_record else {})
        self.units = self.effects.units

    @cached_property
    def can_generate(self) -> bool:
        return is_cmake_project(self.tree.root)

    @cached_property
    def toolkit_home(self) -> str:
        return self.env.get("ASCEND_HOME_PATH") or self.tree.cache.get("ASCEND_INSTALL_PATH", "")

    @cached_property
    def toolkit(self) -> HostToolkit:
        home = self.toolkit_home if self.can_generate else ""
        return find_host_toolkit(home, self._home / "host-digests.json")

    def has_other_toolkit_than(self, product: Stamp) -> bool:
        """Than the one that a file was made with. A record speaks for all files."""
        if self.record and self.has_source_digests:
            return self.toolkit.mark not in ("", self.record.toolkit)
        return is_newer(self.toolkit.installed, product)

    @cached_property
    def digests(self) -> dict[str, str]:
        paths = {*self.files.listing.files, *(self.saved_record.sources if self.saved_record else ())}
        return {path: digest for path in paths if (digest := self.files.digest(path))}

    @cached_property
    def changes(self) -> dict[str, Change]:
        """Since farm last ran cmake or make. Without a record of that, there are none."""
        known = self.saved_record.sources if self.saved_record else {}
        return self.changes_from(known) if known else {}

    def changes_from(self, earlier: Mapping[str, str]) -> dict[str, Change]:
        now = self.digests
        paths = sorted({path for path, _ in now.items() ^ earlier.items()})
        return {p: "deleted" if p not in now else "changed" if p in earlier else "added" for p in paths}

    @cached_property
    def effects_of_changes(self) -> Effects:
        """In these, a deleted file is still there, so that those who include it can be found."""
        deleted = {path: lambda: b"" for path, how in self.changes.items() if how == "deleted"}
        if not (deleted and self.saved_record):
            return self.effects
        return Effects(EarlierFiles(self.files, deleted), self.saved_record.compiled)

    def is_configured(self, unit: str) -> bool:
        """Whether cmake takes it, or would if it ran again."""
        limit = self.tree.limit
        return is_shared(unit) or (unit in limit if limit else unit not in self.units.examples)

    def is_left_so_by_cmake(self, mismatch: Mismatch) -> bool:
        """A fork may copy other files than farm expects, or rewrite them."""
        copied, original = (
            os.path.relpath(path, self.tree.root) for path in (mismatch.copy, mismatch.original)
        )
        return bool(self.record and copied in self.record.unmatched and original not in self.changes)

    def operators_for(self, soc: str) -> set[str]:
        """The units of all operators that a whole tree may have."""
        units = self.units.in_whole_tree & self.units.operators.keys()
        return {
            unit for unit in filter(self.units.has_kernel, units) if self.effects.is_defined_for(unit, soc)
        }

    def fingerprint(self, unit: str, soc: str) -> str:
        """It changes whenever the operator's kernels may."""
        parts = [self.effects.fingerprint(unit, soc), self.toolkit.mark, *self._cmake_args]
        return digest_of(json.dumps(parts).encode())
