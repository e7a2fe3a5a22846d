"""One SOC of one tree: it is prepared, joins the build, and has its output checked."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from farm.action import File
from farm.cann.check.audit import audit
from farm.cann.compiler.environment import toolkit_environment
from farm.cann.plan.plan import Plan, Planner, plans_of
from farm.cann.prepare.record import drop_unfinished_record
from farm.cann.prepare.state import TreeState
from farm.cann.tree import CMAKE_CACHE, LIMIT, open_tree
from farm.coordinator.build import Build
from farm.coordinator.graph import LocalOutcome
from farm.coordinator.local_step import LocalStep
from farm.errors import InputError
from farm.kernels.output_paths import default_root
from farm.kernels.provenance import deleted_operators
from farm.kernels.request import Request
from farm.kernels.selection import Selection
from farm.kernels.steps import CompileOptions
from farm.kernels.submit import OperatorTarget, add_plan, start_publishing, write_index
from farm.kernels.toolkit_choice import ToolkitChoice
from farm.nightly.commits import commit_of
from farm.nightly.config import TreeConfig
from farm.nightly.selection import planner_of
from farm.publish.contents import differences
from farm.publish.folder import FolderChanged
from farm.publish.locks import held_variable
from farm.publish.manifest import RECORDS
from farm.publish.output_root import OutputRoot
from farm.system.commands import Commands
from farm.toolkits import toolkit_script, with_toolkit


class Cell:
    """One SOC of one tree in a night. It has a plan and a root once its kernels have joined the build."""

    def __init__(
        self, build: Build, tree: TreeConfig, soc: str, work: Callable[["Cell"], None], log: Path
    ) -> None:
        """`work` prepares it, and `log` gets the output of that."""
        self.tree, self.soc, self.scope, self.log = tree, soc, f"{tree.label}:{soc}", log
        self.preparing = LocalStep("prepare", self.scope, lambda: work(self), log_file=log)
        self.kernels = LocalStep("kernels", self.scope, self._check, role="check")
        self.commit: str | None = None
        self.plan: Plan | None = None
        self.root: OutputRoot | None = None
        self.planner: Planner | None = None
        self.left_out: list[str] = []
        self.operators: list[OperatorTarget] = []
        # The digest of each file that the runtime reads, by its path in the root, when all was published.
        self.files: dict[str, str] = {}
        self.toolkit: str | None = None
        self._build, self._is_awaited = build, False
        own = {"profile": tree.profile or build.settings.profile}
        self._settings = with_toolkit(build.settings, tree.toolkit).model_copy(update=own)

    def command_variables(self) -> dict[str, str]:
        """A toolkit that was chosen from `toolkits` is sourced, since a command cannot know which it is."""
        settings, variables = self._settings, held_variable()
        if (script := toolkit_script(settings)) != settings.toolkit_env:
            variables = toolkit_environment(script) | variables | {"FARM_TOOLKIT_ENV": str(script)}
        return variables | ({"FARM_TOOLKIT": settings.toolkit} if settings.toolkit else {})

    def prepare(self, commands: Commands) -> None:
        folder = self.tree.folder
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder. Correct the tree's path in the nightly file.")
        try:
            if command := self.tree.prepare_for(self.soc):
                self._build.say(f"Preparing {self.scope}.")
                commands.run(command, folder, self.log, variables=self.command_variables())
                drop_unfinished_record(open_tree(folder))
        finally:
            self.commit = commit_of(folder)

    def make_plan(self) -> Plan:
        tree, folder, settings = self.tree, self.tree.folder, self._settings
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
            plan, complete=not extent, warnings=[f"{tree.label}: {text}" for text in plan.warnings]
        )

    def join(self, plan: Plan, toolkit: ToolkitChoice, options: CompileOptions) -> None:
        """The targets are held back until the snapshot is whole, so a cell joins entirely or not at all."""
        build = self._build
        path = default_root(plan.tree, self.soc, simulate=build.services.simulate)
        _check_writable(path)
        targets: list[OperatorTarget] = []
        settings = self._settings
        state = TreeState(plan.tree, settings.home, toolkit_script(settings), settings.cmake_args)
        self.root = add_plan(build, plan, path, toolkit, options, targets.append, state)
        self.plan, self.operators, self.toolkit = plan, targets, toolkit.id_for(self.soc)
        if flags := self.root.origin.flags:
            build.warn(f"{self.scope} is built with {' '.join(flags)}, as its {CMAKE_CACHE} asks.")
        for target in targets:
            target.scope = self.scope
            build.add(target)

    def publish(self, *, is_awaited: bool) -> None:
        """Lets its kernels into its root, which must be locked, and then checks them there."""
        self._is_awaited = is_awaited
        removals = []
        if self.root:
            self._build.check_at_end(self._check_again)
            removals = start_publishing(self._build, self.root, self.scope)
        self._build.start(self.kernels, after=[*self.operators, *removals])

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
        if not (root and plan and all(step.result for one in self.operators for step in one.steps)):
            return LocalOutcome("not_run", "not every kernel was built")
        findings = audit(plan, root.path, ignored=root.added_by_package())
        errors = [one.message for one in findings if one.severity == "error"]
        errors = root.problems() or errors or list(differences(root.made_files(), self.files))
        try:
            root.folder.raise_if_changed(
                [*filter(None, [root.other_toolkits()]), *errors], "is not what this night built"
            )
            return LocalOutcome(outputs=self._snapshot(root) if self._is_awaited else {})
        except FolderChanged as error:
            return LocalOutcome("failed", str(error))

    def _check_again(self) -> None:
        """A job or a later tree's package command may have changed the root. A red night has said enough."""
        if not self._build.journal.failures:
            self.check_unchanged("after it was checked")

    def _snapshot(self, root: OutputRoot) -> dict[str, File]:
        found = {path: self._build.snapshot.add_file(root.path / path).digest for path in self.files}
        root.folder.raise_if_changed(list(differences(self.files, found)), "was changed")
        return {f"kernels/{self.tree.label}/{self.soc}/{path}": File(digest=d) for path, d in found.items()}


def _check_writable(root: Path) -> None:
    """Once a cell has joined the build, a root that cannot be opened would end the night for every tree."""
    nearest = next(path for path in (root / RECORDS, root, *root.parents) if os.path.lexists(path))
    if not (os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)):
        raise InputError(
            f"Cannot publish to {root}: {nearest} is not a folder that this user can write to. "
            "Remove it, or change its owner."
        )
