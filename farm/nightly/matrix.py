"""The producer behind `farm nightly`: it prepares and snapshots each tree and SOC in turn."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from farm.cann.plan.plan import Plan, plan_builds, shared_script_warnings
from farm.cann.prepare.record import drop_unfinished_record
from farm.cann.tree import CMAKE_CACHE, find_tree, open_tree
from farm.coordinator.build import Build
from farm.coordinator.graph import Target
from farm.errors import InputError
from farm.jobs.job import Job
from farm.jobs.steps import add_jobs
from farm.journal import StepRecord
from farm.kernels.output_root import OutputRoot
from farm.kernels.steps import CompileOptions
from farm.kernels.submit import add_plan, default_root, start_publishing
from farm.kernels.toolkit_choice import ToolkitChoice, choose_toolkit
from farm.nightly.archive import ArchivedRun
from farm.nightly.config import TreeConfig
from farm.nightly.hooks import local_step, recording
from farm.system.commands import Commands
from farm.system.files import tree_lock

GIT_SECONDS = 60


@dataclass
class Cell:
    """One SOC of one tree. It has a root once its kernels have joined the build."""

    tree: TreeConfig
    soc: str
    commit: str | None = None
    root: Path | None = None
    preparing: StepRecord = field(init=False)

    def __post_init__(self) -> None:
        self.preparing = local_step("prepare", self.scope)

    @property
    def scope(self) -> str:
        return f"{self.tree.label}:{self.soc}"


class Matrix:
    def __init__(
        self,
        trees: Sequence[TreeConfig],
        jobs: Mapping[Path, list[Job]],
        options: CompileOptions,
        run: ArchivedRun,
        commands: Commands,
    ) -> None:
        self.rows = [[Cell(tree, soc) for soc in tree.socs] for tree in trees]
        self.cells = [cell for row in self.rows for cell in row]
        self._job_files = [(file, jobs[file], local_step("prepare", file.name)) for file in jobs]
        self.local_steps = [*(cell.preparing for cell in self.cells), *(step for *_, step in self._job_files)]
        self._options, self._run, self._commands = options, run, commands

    def produce(self, build: Build) -> None:
        if self.rows:
            toolkit = choose_toolkit(build.services, build.services.socs, build.say)
            for row in self.rows:
                self._add_tree(build, row, toolkit)
        no_cache = self._options.cache != "use"
        for file, jobs, preparing in self._job_files:
            with recording(preparing):
                add_jobs(build, jobs, self._run.folder / "jobs" / file.stem, no_cache=no_cache)

    def _add_tree(self, build: Build, row: Sequence[Cell], toolkit: ToolkitChoice) -> None:
        added = []
        for cell in row:
            with recording(cell.preparing):
                self._prepare(build, cell)
                with tree_lock(cell.tree.folder.resolve(), build.say, preparing=False):
                    plan = self._plan(build, cell)
                    added.append((cell, plan, self._add(build, cell, plan, toolkit)))
            if not cell.root:
                build.record.outputs = [str(joined.root) for joined in self.cells if joined.root]
                build.say(f"{cell.preparing.name}: {cell.preparing.message}")
        if not row[0].tree.prepare:
            for warning in shared_script_warnings([plan for _, plan, _ in added]):
                build.warn(f"{row[0].tree.label}: {warning}")
        # Only now, since a prepare command may delete every output root of its tree.
        # The order is that of `submit`, so that neither holds a root that the other waits for.
        for cell, _, root in sorted(added, key=lambda one: one[2].path.resolve()):
            build.at_end(root.write_index_and_close)
            start_publishing(build, root, cell.scope)

    def _prepare(self, build: Build, cell: Cell) -> None:
        folder = cell.tree.folder
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder. Correct the tree's path in the nightly file.")
        try:
            if command := cell.tree.prepare_for(cell.soc):
                build.say(f"Preparing {cell.scope}.")
                self._commands.run(command, folder, self._run.log(f"prepare/{cell.tree.label}.{cell.soc}"))
                drop_unfinished_record(open_tree(folder))
        finally:
            cell.commit = _commit_of(folder)

    def _plan(self, build: Build, cell: Cell) -> Plan:
        folder = cell.tree.folder
        if not (folder / CMAKE_CACHE).is_file():
            raise InputError(f"{folder} has no {CMAKE_CACHE}. Have its prepare command run `farm prepare`.")
        (plan,) = plan_builds(find_tree(folder, cell.tree.profile or build.settings.profile), [cell.soc], [])
        if not plan.operators:
            raise InputError(" ".join([f"{folder} has no kernels for {cell.soc}.", *plan.warnings[:3]]))
        return replace(plan, warnings=[f"{cell.tree.label}: {warning}" for warning in plan.warnings])

    def _add(self, build: Build, cell: Cell, plan: Plan, toolkit: ToolkitChoice) -> OutputRoot:
        """The targets are held back until the snapshot is whole, so a cell joins entirely or not at all."""
        targets: list[Target] = []
        path = default_root(plan.tree, cell.soc, simulate=build.services.simulate)
        _check_writable(path)
        # make knows better than file times do which sources the library has.
        options = replace(self._options, tolerated={"library"}) if cell.tree.prepare else self._options
        root = add_plan(build, plan, path, toolkit, options, targets.append)
        for target in targets:
            target.scope = cell.scope
            build.add(target)
        cell.root = path
        return root


def _check_writable(root: Path) -> None:
    """Once a cell has joined the build, a root that cannot be opened would end the night for every tree."""
    nearest = next(path for path in (root / ".farm", root, *root.parents) if os.path.lexists(path))
    if not (os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)):
        raise InputError(
            f"Cannot publish to {root}: {nearest} is not a folder that this user can write to. "
            "Remove it, or change its owner."
        )


def _commit_of(folder: Path) -> str | None:
    """The checkout's commit, with "-dirty" after it if tracked files were edited."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=64", "--exclude=*"]
    with suppress(OSError, subprocess.SubprocessError):
        found = subprocess.run(command, cwd=folder, capture_output=True, timeout=GIT_SECONDS, check=True)
        return found.stdout.decode().strip()
    return None
