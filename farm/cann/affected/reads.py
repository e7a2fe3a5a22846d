"""Which changes the compiles of a prepared operator read. Its script tells more than the sources do."""

import os
from functools import cache, cached_property
from pathlib import Path

from farm.cann.affected.operators import describe_change
from farm.cann.inputs.includes import Form, find_includes
from farm.cann.inputs.sources import SourceScanner
from farm.cann.plan.plan import Operator
from farm.cann.prepare.repository import OPTIONS_FILE, Role, is_header, is_unused, role_of
from farm.cann.prepare.source_files import links_from
from farm.cann.prepare.state import TreeState
from farm.errors import InputError
from farm.store.snapshot import Snapshot
from farm.system.files import read_file
from farm.system.git import Change


class ReadFinder:
    def __init__(
        self,
        state: TreeState,
        soc: str,
        changes: dict[str, Change],
        scanner: SourceScanner,
        snapshot: Snapshot,
    ) -> None:
        self._state, self._tree, self._soc, self._originals = state, state.tree, soc, state.originals
        self._changes, self._scanner, self._snapshot = changes, scanner, snapshot
        self._paths_behind = cache(self._find_paths_behind)
        self._stale_copy = cache(lambda copy: self._originals.changed([copy], soc))

    def change_read_by(self, operator: Operator) -> str | None:
        if OPTIONS_FILE in self._changes and not self._state.units.of(operator):
            return describe_change(OPTIONS_FILE, self._changes[OPTIONS_FILE])
        try:
            files = self._scanner.sources(operator.script).inputs.files
        except InputError:
            return "its sources cannot be read"
        copies = map(self._scanner.mounts(operator.script).host_path, files)
        read = filter(None, [*copies, operator.script, operator.binary_json, operator.key_ini])
        paths = {path for file in read for path in self._paths_behind(file)}
        includes = [
            one for file in files.values() for one in self._snapshot.parsed(file.digest, find_includes)
        ]
        is_computed = any(include.form is Form.COMPUTED for include in includes)
        names, script = {os.path.basename(one.name) for one in includes}, read_file(operator.script)
        for path, how in self._all_changes.items():
            name = os.path.basename(path)
            # A file that comes or goes may hide another of its name, or no longer does.
            may_hide = how != "changed" and (is_header(name) or not is_unused(self._tree, path))
            is_named = may_hide and (is_computed or name in names or os.fsencode(name) in script)
            is_own = (
                may_hide and role_of(path) is Role.KERNEL and f"/{operator.name}/op_kernel/" in f"/{path}"
            )
            if path in paths or is_named or is_own:
                return describe_change(path, how)
        # The original may include a changed file that its copy does not.
        stale = [one for path in sorted(paths) for one in self._stale_copy(path)]
        mismatch = next(iter(stale), None) or next(self._originals.stale_configs(operator), None)
        return str(mismatch).removesuffix(".") if mismatch else None

    @cached_property
    def _all_changes(self) -> dict[str, Change]:
        """A tree that was prepared on another branch has copies that git knows nothing of."""
        tops = sorted(path.name for path in self._tree.tbe.glob("ascendc/*"))
        found = (mismatch for top in tops for mismatch in self._originals.added_or_deleted(top))
        unprepared = {os.path.relpath(one.original, self._tree.root): one.how for one in found}
        return unprepared | self._changes

    def _find_paths_behind(self, file: Path) -> set[str]:
        root = self._tree.root
        original = self._originals.original(os.path.relpath(file, root), self._soc)
        return {
            os.path.relpath(path, root) for one in (file, original) if one for path in links_from(str(one))
        }
