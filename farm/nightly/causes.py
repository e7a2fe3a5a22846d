"""Which of a tree's changes can have caused a failure. It asks what `--changed` asks of each path."""

import re
from collections.abc import Callable, Collection, Mapping
from functools import cached_property, partial
from typing import NamedTuple

from farm.cann.affected.operators import (
    ChangedFiles,
    UnitInputs,
    effects_before,
    may_affect_any_project,
    may_select_any,
    reason_for_all,
)
from farm.cann.prepare.effects import Effects
from farm.cann.prepare.repository import OPTIONS_FILE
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
    def __init__(
        self, state: TreeState, changes: Mapping[str, ChangedFiles], *, is_operator_tree: bool
    ) -> None:
        """`changes` are by name, such as a commit's id, and the newest come first."""
        self._state, self._changes, self._is_operator_tree = state, changes, is_operator_tree

    def of(self, failure: Failure, *, must_find_one: bool) -> list[str]:
        """The names of the changes that can have caused this failure."""
        found = self._for_all | self._where(partial(self._was_read, failure))
        for unit in (units := self._units_of(failure)):
            inputs = UnitInputs(self._before, self._state.effects, unit, failure.soc)
            found |= self._where(partial(_affects, inputs))
        # farm knows all that a kernel of an operator tree depends on, but not all that a command does.
        knows_all_inputs = failure.operator and self._is_operator_tree
        names_an_operator = failure.operator or units
        if must_find_one and not knows_all_inputs and not (found and names_an_operator):
            found |= self._where(partial(may_select_any, self._state))
        return [name for name in self._changes if name in found]

    def _where(self, holds: Callable[[ChangedFiles], bool]) -> set[str]:
        return {name for name, changes in self._changes.items() if holds(changes)}

    @cached_property
    def _for_all(self) -> set[str]:
        def affects_all(changes: ChangedFiles) -> bool:
            return bool(
                reason_for_all(
                    self._state, changes if self._is_operator_tree else may_affect_any_project(changes)
                )
            )

        return self._where(affects_all)

    def _was_read(self, failure: Failure, changes: ChangedFiles) -> bool:
        """A project compiles copies of its files, which are known by their names and contents."""
        names = {name for name, _ in failure.files}
        for path in changes.files:
            if (name := path.rpartition("/")[2]) in names and (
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
        for changes in self._changes.values():
            for path, how in changes.files.items():
                if path == OPTIONS_FILE or (how == "deleted" and not self._state.files.is_file(path)):
                    earlier[path] = partial(changes.earlier, path)
        return effects_before(self._state, earlier) if earlier else self._state.effects


def _affects(inputs: UnitInputs, changes: ChangedFiles) -> bool:
    return bool(inputs.why_certainly(changes.files) or inputs.changed_kernel_source(changes.files))
