"""Which of a tree's changes can have caused a failure. It asks what `--changed` asks of each path."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

from farm.cann.affected.operators import (
    ChangedFiles,
    UnitInputs,
    effects_before,
    may_select_any,
    reason_for_all,
)
from farm.cann.prepare.effects import Effects
from farm.cann.prepare.repository import OPTIONS_FILE, may_be_read
from farm.cann.prepare.state import TreeState
from farm.cann.prepare.units import is_shared


class Failure(NamedTuple):
    soc: str
    # The operator's type. It is empty if the tree's `prepare` or `command` has failed by itself.
    operator: str = ""
    # What the failed compiles had in their sandboxes, each file by its name and digest.
    files: Collection[tuple[str, str]] = ()
    # The names that those files include, and that the sandbox lacked.
    absent: Collection[str] = ()
    # The message, and the end of the log.
    text: str = ""


class Causes:
    def __init__(self, state: TreeState, changes: Sequence[ChangedFiles], *, is_operator_tree: bool) -> None:
        """`changes` are those of each commit, newest first."""
        self._state, self._changes, self._is_operator_tree = state, changes, is_operator_tree

    def of(self, failure: Failure, *, must_find_one: bool) -> list[int]:
        """Their places among the changes."""
        found = set(self._for_all)
        found.update(self._where(partial(self._was_read, failure)))
        for unit in self._units_of(failure):
            inputs = UnitInputs(self._before, self._state.effects, unit, failure.soc)
            found.update(self._where(partial(_affects, inputs)))
        # farm knows all that a kernel of an operator tree depends on, but not all that a command does.
        if must_find_one and found == self._for_all and not (failure.operator and self._is_operator_tree):
            found.update(self._where(partial(may_select_any, self._state)))
        return sorted(found)

    def _where(self, holds: Callable[[ChangedFiles], bool]) -> Iterable[int]:
        return (place for place, changes in enumerate(self._changes) if holds(changes))

    @cached_property
    def _for_all(self) -> set[int]:
        def affects_all(changes: ChangedFiles) -> bool:
            # Any other project may have many files that have nothing to do with its kernels.
            if not self._is_operator_tree:
                known = {p: how for p, how in changes.files.items() if may_be_read(p) or p in changes.folders}
                changes = changes._replace(files=known)
            return bool(reason_for_all(self._state, changes))

        return set(self._where(affects_all))

    def _was_read(self, failure: Failure, changes: ChangedFiles) -> bool:
        """A project compiles copies of its files, which are known by their names and contents."""
        names = {name for name, _ in failure.files}
        for path in changes.files:
            if (name := os.path.basename(path)) in names and (
                name,
                self._state.files.digest(path),
            ) in failure.files:
                return True
            if name in failure.absent and not self._state.files.is_file(path):
                return True
        return False

    def _units_of(self, failure: Failure) -> set[str]:
        units = self._before.units
        if failure.operator:
            return set(filter(None, [units.unit_of(failure.operator)]))
        message, *log = failure.text.replace(str(self._state.tree.root), "").splitlines() or [""]
        errors = "\n".join([message, *(line for line in log if "error" in line.lower())])
        return {
            unit
            for unit in units.all.intersection(re.findall(r"(?<=/)[\w-]+(?=/)", errors))
            if not is_shared(unit)
        }

    @cached_property
    def _before(self) -> Effects:
        """Tonight's files with the deleted ones put back, so that those who still include them are found.

        One look then serves all commits: what breaks an operator tonight is something that it still reads.
        """
        earlier: dict[str, Callable[[], bytes]] = {}
        for changes in self._changes:
            for path, how in changes.files.items():
                if path == OPTIONS_FILE or (how == "deleted" and not self._state.files.is_file(path)):
                    earlier[path] = partial(changes.earlier, path)
        return effects_before(self._state, earlier) if earlier else self._state.effects


def _affects(inputs: UnitInputs, changes: ChangedFiles) -> bool:
    return bool(inputs.why_certainly(changes.files) or inputs.changed_kernel_source(changes.files))
