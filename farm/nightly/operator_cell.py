"""A cell of an operator repository: it is prepared, joins the build, and has its output checked."""

import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from farm.cann.check.audit import audit
from farm.cann.plan.plan import Plan, Planner, plans_of
from farm.cann.prepare.record import drop_unfinished_record
from farm.cann.prepare.state import TreeState
from farm.cann.tree import CMAKE_CACHE, LIMIT, open_tree
from farm.coordinator.graph import LocalOutcome, Target
from farm.errors import InputError
from farm.kernels.output_paths import default_root
from farm.kernels.provenance import deleted_operators
from farm.kernels.request import Request
from farm.kernels.selection import Selection
from farm.kernels.submit import OperatorTarget, add_plan, start_publishing, write_index
from farm.nightly.cell import Cell, Night
from farm.nightly.rounds import Round
from farm.nightly.selection import planner_of
from farm.publish.contents import differences
from farm.publish.folder import FolderChanged
from farm.publish.manifest import RECORDS
from farm.publish.output_root import OutputRoot
from farm.toolkits import toolkit_script

# Planning is all computation, so trees would gain nothing from doing it side by side.
_PLANNING = threading.Lock()


class OperatorCell(Cell):
    """A cell that farm plans and publishes itself. `root` is None until its kernels are added."""

    def __init__(
        self, night: Night, own_round: Round, soc: str, check_tree: Callable[["OperatorCell"], None]
    ) -> None:
        """`check_tree` is called once it has a plan."""
        super().__init__(night, own_round, soc, "prepare")
        self.plan: Plan | None = None
        self.root: OutputRoot | None = None
        self.planner: Planner | None = None
        self._targets: list[OperatorTarget] = []
        self._check_tree = check_tree

    def publish(self, after: Sequence[Target], *, is_last: bool) -> None:
        """Lets its kernels into its root, which must be locked, and then checks them there.

        Unless it `is_last` in its tree, a later round may delete or replace them.
        """
        removals = start_publishing(self._build, self.root, self.scope) if self.root else []
        if self.root and is_last:
            self._build.check_at_end(self._check_again)
        self._build.start(self.kernels, after=[*self._targets, *removals, *after])

    def _add_kernels(self) -> None:
        if command := self.round.expand_command(self.tree.prepare, self.soc):
            self._build.say(f"Preparing {self.scope}.")
            with self._night.run.recording_changes(lambda path: not self._night.is_in_round_folder(path)):
                self._night.commands.run(
                    command, self.tree.folder, self.log, variables=self.command_variables()
                )
            drop_unfinished_record(open_tree(self.tree.folder))
        with _PLANNING:
            self.plan = self._make_plan()
            self._check_tree(self)
            self._join(self.plan)

    def _make_plan(self) -> Plan:
        tree, folder, settings = self.tree, self.tree.folder, self.settings
        planner = planner_of(tree, self.soc, settings.profile)
        selection = Selection(Request(planner.tree.root, [self.soc], tree.ops, tree.exclude), settings)
        selection.refuse_unconfigured()
        self.planner, self.left_out = planner, planner.narrow(tree.ops, tree.exclude)
        (plan,) = plans_of([planner])
        if not plan.operators:
            causes = ["Its `ops` and `exclude` leave none."] if self.left_out else plan.warnings[:3]
            raise InputError(" ".join([f"{folder} has no kernels for {self.soc}.", *causes]))
        # The root is to hold this plan and no more, so what earlier builds left of the rest is removed.
        # But an operator that the night wants is not removed merely because it is not configured.
        if extent := "" if selection.is_configured_for_all() else selection.describe_limit():
            root = default_root(plan.tree, self.soc, simulate=self._build.services.simulate)
            plan = replace(plan, deleted=deleted_operators(selection.state, root, self.soc))
            plan.warnings.append(f"{extent} The cmake option {LIMIT} leaves out the others.")
        return replace(
            plan, complete=not extent, warnings=[f"{self.round.label}: {text}" for text in plan.warnings]
        )

    def _join(self, plan: Plan) -> None:
        """The targets are held back until the snapshot is whole, so a cell joins entirely or not at all."""
        build, settings, toolkit = self._build, self.settings, self.choice
        path = default_root(plan.tree, self.soc, simulate=build.services.simulate)
        _check_writable(path)
        targets: list[OperatorTarget] = []
        state = TreeState(plan.tree, settings.home, toolkit_script(settings), settings.cmake_args)
        self.root = add_plan(build, plan, path, toolkit, self._night.options, targets.append, state)
        self._targets = targets
        self.operators = {target.operator.folder: target.operator.type for target in targets}
        self._steps, self.flags = (
            [step for target in targets for step in target.steps],
            self.root.origin.flags,
        )
        if self.flags:
            build.warn(f"{self.scope} is built with {' '.join(self.flags)}, as its {CMAKE_CACHE} asks.")
        for target in targets:
            target.scope = self.scope
            build.add(target)

    def check_unchanged(self, when: str) -> None:
        assert self.root
        self.root.folder.raise_if_changed(
            list(differences(self.files, self.root.shipped_files())), f"was changed {when}"
        )

    def _check(self) -> LocalOutcome:
        root, plan = self.root, self.plan
        if root:
            write_index(self._build, root)
            self.files = root.shipped_files()
            self.output = root.path if self.files else None
        if not (root and plan and all(step.result for step in self.steps)):
            if root and self.tree.toolkits:
                # What a failed operator keeps in the root may be of another toolkit.
                self.files = dict(self.files.items() & root.made_files().items())
            return LocalOutcome("not_run", "not every kernel was built")
        findings = audit(plan, root.path, ignored=root.added_by_package())
        errors = [one.message for one in findings if one.severity == "error"]
        errors = root.problems() or errors or list(differences(root.made_files(), self.files))
        try:
            root.folder.raise_if_changed(
                [*filter(None, [root.other_toolkits()]), *errors], "is not what this night built"
            )
            return self._give_to_jobs(partial(self._snapshot, root))
        except FolderChanged as error:
            return LocalOutcome("failed", str(error))

    def _check_again(self) -> None:
        """A job or a later tree's package command may have changed the root. A red night has said enough."""
        if not self._build.journal.failures:
            self.check_unchanged("after it was checked")

    def _snapshot(self, root: OutputRoot) -> dict[str, str]:
        found = {path: self._build.snapshot.add_file(root.path / path).digest for path in self.files}
        root.folder.raise_if_changed(list(differences(self.files, found)), "was changed")
        return found


def _check_writable(root: Path) -> None:
    """Once a cell has joined the build, a root that cannot be opened would end the night for every tree."""
    nearest = next(path for path in (root / RECORDS, root, *root.parents) if os.path.lexists(path))
    if not (os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)):
        raise InputError(
            f"Cannot publish to {root}: {nearest} is not a folder that this user can write to. "
            "Remove it, or change its owner."
        )
