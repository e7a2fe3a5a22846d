"""What the compiles of each operator read, as the files that users edit."""

import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from farm.cann.inputs.includes import Form, find_includes
from farm.cann.inputs.sources import SourceScanner
from farm.cann.plan.plan import Operator, Plan
from farm.cann.prepare.originals import Originals
from farm.store.snapshot import Snapshot
from farm.system.files import read_file


class Reads(NamedTuple):
    # From the tree's root: the copies and their originals, and where links lead.
    paths: set[str]
    # The last parts of the names that they include. None if a macro gives one.
    names: set[str] | None
    script: bytes

    def may_name(self, file_name: str) -> bool:
        return self.names is None or file_name in self.names or os.fsencode(file_name) in self.script


class ReadFinder:
    def __init__(self, plan: Plan, originals: Originals, scanner: SourceScanner, snapshot: Snapshot) -> None:
        self._plan, self._originals, self._scanner, self._snapshot = plan, originals, scanner, snapshot
        self._paths_behind = cache(self._find_paths_behind)

    def reads_of(self, operator: Operator) -> Reads:
        files = self._scanner.sources(operator.script).inputs.files
        copies = map(self._scanner.mounts(operator.script).host_path, files)
        read = filter(None, [*copies, operator.script, operator.binary_json, operator.key_ini])
        includes = [
            one for file in files.values() for one in self._snapshot.parsed(file.digest, find_includes)
        ]
        is_computed = any(include.form is Form.COMPUTED for include in includes)
        return Reads(
            {path for file in read for path in self._paths_behind(file)},
            None if is_computed else {os.path.basename(include.name) for include in includes},
            read_file(operator.script),
        )

    def _find_paths_behind(self, file: Path) -> set[str]:
        root = self._plan.tree.root
        original = self._originals.original(os.path.relpath(file, root), self._plan.soc)
        return {
            os.path.relpath(path, root) for one in (file, original) if one for path in _links_from(str(one))
        }


def _links_from(path: str) -> Iterator[str]:
    """A path, each link that it leads through, and the file at its end."""
    seen = set()
    while path not in seen:
        seen.add(path)
        yield from (path, os.path.realpath(path))
        if os.path.islink(path):
            path = os.path.normpath(os.path.join(os.path.realpath(os.path.dirname(path)), os.readlink(path)))
