"""One look at a tree: its sources, what it is configured for, and what has changed since farm prepared it."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from farm.action import digest_of
from farm.cann.prepare.effects import Effects
from farm.cann.prepare.host_toolkit import HostToolkit, find_host_toolkit
from farm.cann.prepare.originals import Mismatch, Originals
from farm.cann.prepare.record import read_record
from farm.cann.prepare.source_files import EarlierFiles, SourceFiles
from farm.cann.prepare.units import is_shared
from farm.cann.tree import Tree, is_cmake_project
from farm.system.git import Change


class TreeState:
    def __init__(self, tree: Tree, home: Path, env: Mapping[str, str]) -> None:
        """`home` is farm's own folder, and `env` the toolkit's environment."""
        self.tree, self.env, self._home = tree, env, home
        self.last_record = record = read_record(tree)
        # None if somebody else has prepared the tree.
        self.record = record if record and record.describes(tree) else None
        self.is_recorded = bool(self.record and self.record.sources)
        self.look_at_copies()
        self.expect_options(tree.cache)

    def look_at_copies(self) -> None:
        self.originals = Originals(self.tree, judges_every_folder=self.is_recorded)

    def expect_options(self, cache: Mapping[str, str]) -> None:
        """Some cmake options decide which sources a tree has. Call this before they are looked at."""
        self.files = SourceFiles(replace(self.tree, cache=cache), self._home / "sources")
        self.effects = Effects(self.files, self.last_record.compiled if self.last_record else {})
        self.units = self.effects.units

    @cached_property
    def can_generate(self) -> bool:
        return is_cmake_project(self.tree.root)

    @cached_property
    def toolkit_home(self) -> str:
        return self.env.get("ASCEND_HOME_PATH") or self.tree.cache.get("ASCEND_INSTALL_PATH", "")

    @cached_property
    def toolkit(self) -> HostToolkit:
        return find_host_toolkit(self.toolkit_home * self.can_generate, self._home / "host-digests.json")

    @cached_property
    def digests(self) -> dict[str, str]:
        paths = {*self.files.listing.files, *(self.last_record.sources if self.last_record else ())}
        return {path: digest for path in paths if (digest := self.files.digest(path))}

    @cached_property
    def changes(self) -> dict[str, Change]:
        """Since farm last ran cmake or make. Without a record of that, there are none."""
        known = self.last_record.sources if self.last_record else {}
        return self.changes_from(known) if known else {}

    def changes_from(self, earlier: Mapping[str, str]) -> dict[str, Change]:
        now = self.digests
        paths = sorted({path for path, _ in now.items() ^ earlier.items()})
        return {p: "deleted" if p not in now else "changed" if p in earlier else "added" for p in paths}

    @cached_property
    def effects_of_changes(self) -> Effects:
        """In these, a deleted file is still there, so that those who include it can be found."""
        deleted = {path: bytes for path, how in self.changes.items() if how == "deleted"}
        if not (deleted and self.last_record):
            return self.effects
        return Effects(EarlierFiles(self.files, deleted), self.last_record.compiled)

    def is_configured(self, unit: str) -> bool:
        """Whether cmake takes it, or would if it ran again."""
        limit = self.tree.limit
        return is_shared(unit) or (unit in limit if limit else unit not in self.units.examples)

    def is_left_so_by_cmake(self, mismatch: Mismatch) -> bool:
        """A fork may copy other files than farm expects, or rewrite them."""
        copy, original = (
            os.path.relpath(path, self.tree.root) for path in (mismatch.copy, mismatch.original)
        )
        return bool(self.record and copy in self.record.unmatched and original not in self.changes)

    def operators_for(self, soc: str) -> set[str]:
        """The units of all operators that a whole tree may have."""
        units = self.units.in_whole_tree & self.units.operators.keys()
        return {
            unit for unit in filter(self.units.has_kernel, units) if self.effects.is_defined_for(unit, soc)
        }

    def fingerprint(self, unit: str, soc: str) -> str:
        """It changes whenever the operator's kernels may."""
        return digest_of(f"{self.effects.fingerprint(unit, soc)} {self.toolkit.mark}".encode())
