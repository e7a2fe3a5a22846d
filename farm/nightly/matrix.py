"""The producer behind `farm nightly`. `Matrix.produce` is the order of a night."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from farm.cann.plan.plan import shared_script_warnings
from farm.coordinator.build import Build
from farm.coordinator.graph import Target
from farm.coordinator.local_step import LocalStep
from farm.errors import FarmError, InputError
from farm.jobs.steps import add_jobs
from farm.kernels.output_paths import LOCK
from farm.kernels.steps import CompileOptions
from farm.kernels.toolkit_choice import ToolkitChoice, choose_toolkit
from farm.nightly.archive import ArchivedRun
from farm.nightly.cell import Cell
from farm.nightly.packaging import Package
from farm.nightly.selection import unmatched_patterns
from farm.nightly.work import OUTPUT_FOLDERS, Work
from farm.system.commands import Commands
from farm.system.files import lock_file, tree_lock


class Matrix:
    def __init__(
        self, build: Build, work: Work, options: CompileOptions, run: ArchivedRun, commands: Commands
    ) -> None:
        self._rows = [[Cell(build, tree, soc) for soc in tree.socs] for tree in work.trees]
        self.cells = [cell for row in self._rows for cell in row]
        self.packages = [Package(build, row, run) for row in self._rows if row[0].tree.package]
        self._job_files = {file: LocalStep("prepare", file.name, build.report) for file in work.jobs}
        self.preparations = [*(cell.preparing for cell in self.cells), *self._job_files.values()]
        # The log of each step that runs a command, by the step's name.
        self.logs = {c.preparing.step.name: run.log(f"prepare/{c.tree.label}.{c.soc}") for c in self.cells}
        self.logs |= {package.step.step.name: package.log for package in self.packages}
        self._build, self._work, self._options, self._run, self._commands = (
            build,
            work,
            options,
            run,
            commands,
        )

    def produce(self, held: contextlib.ExitStack) -> None:
        """The trees' locks go into `held`."""
        build, awaited = self._build, self._work.awaited
        awaitable = [*(cell.kernels for cell in self.cells), *(package.step for package in self.packages)]
        for step in (*self.preparations, *awaitable):
            build.add(step)
        for warning in self._work.warnings():
            build.warn(warning)
        build.accept_input()
        # One order for all nightlies, so that two cannot each hold a tree that the other waits for.
        for folder in sorted(tree.folder.resolve() for tree in self._work.trees if tree.folder.is_dir()):
            held.enter_context(tree_lock(folder, build.say, alone=True))
            self._wait_for_running_builds(folder)
        if self._rows:
            toolkit = choose_toolkit(build.services, build.services.socs, build.say)
            for row in self._rows:
                self._add_tree(row, toolkit)
        early, late = self._add_jobs({one.step.name: one for one in awaitable})
        self._finish_cells(awaited)
        # A package command may use what the jobs have made.
        build.wait_until(lambda: all(job.is_settled for job in early))
        made = {step: step.outputs for job in early for step in job.steps}
        for number, package in enumerate(self.packages):
            package.make(self._commands, self.packages[:number], is_awaited=package.step.step.name in awaited)
        build.wait_until(lambda: all(job.is_settled for job in (*early, *late)))
        if self.packages and (redone := [step.name for step in made if step.outputs != made[step]]):
            raise FarmError(
                f"The store lost the outputs of {redone[0]}, and they came out differently the second time. "
                "A package may hold the first ones, so run the night again."
            )
        for package in self.packages:
            package.check_at_the_end()

    def _wait_for_running_builds(self, tree: Path) -> None:
        """They have read the tree, but still publish. A prepare command could delete their roots."""
        for lock in sorted(path for name in OUTPUT_FOLDERS for path in tree.glob(f"{name}/*/bin/{LOCK}")):
            with contextlib.suppress(OSError):
                os.close(lock_file(lock, "", lambda other: self._build.say(f"Waiting for {other}.")))

    def _add_tree(self, row: Sequence[Cell], toolkit: ToolkitChoice) -> None:
        build, tree = self._build, row[0].tree
        for cell in row:
            with cell.preparing.running(log := self.logs[cell.preparing.step.name]):
                cell.prepare(self._commands, log)
                plan = cell.make_plan()
                if cell is row[-1] and all(one.planner for one in row):
                    self._check_patterns(row)
                cell.join(plan, toolkit, self._options)
            build.record.outputs = [str(one.root.path) for one in self.cells if one.root]
        if not tree.prepare:
            for warning in shared_script_warnings([cell.plan for cell in row if cell.plan]):
                build.warn(f"{tree.label}: {warning}")
        # Only now, since a prepare command may delete every output root of its tree.
        # The order is that of `submit`, so that neither holds a root that the other waits for.
        for _, cell in sorted((cell.root.path.resolve(), cell) for cell in row if cell.root):
            cell.start_publishing()

    def _check_patterns(self, row: Sequence[Cell]) -> None:
        """A slip in `ops` would ship less than was meant. An operator that is excluded may just have gone."""
        tree, planners = row[0].tree, [cell.planner for cell in row if cell.planner]
        is_partial = bool(self._work.only)
        for pattern, text in unmatched_patterns(tree, planners, is_partial=is_partial):
            if pattern in tree.ops and not is_partial:
                raise InputError(text)
            self._build.warn(text)

    def _add_jobs(self, night_steps: Mapping[str, LocalStep]) -> tuple[list[Target], list[Target]]:
        """Those that come before packaging, and those that wait for a package, even through others."""
        early: list[Target] = []
        late: list[Target] = []
        for file, preparing in self._job_files.items():
            jobs, later = self._work.jobs[file], {package.step.step.name for package in self.packages}
            with preparing.running():
                output, no_cache = self._run.folder / "jobs" / file.stem, self._options.cache != "use"
                targets = add_jobs(self._build, jobs, output, no_cache=no_cache, night_steps=night_steps)
                for job, target in zip(jobs, targets, strict=True):
                    if later.isdisjoint(job.after):
                        early.append(target)
                    else:
                        later.add(job.name)
                        late.append(target)
        return early, late

    def _finish_cells(self, awaited: set[str]) -> None:
        """Each as soon as it is published, since jobs may be waiting for it."""
        left = list(self.cells)
        while left:
            self._build.wait_until(lambda: any(cell.is_published for cell in left))
            for cell in [cell for cell in left if cell.is_published]:
                cell.finish(is_awaited=cell.kernels.step.name in awaited)
                left.remove(cell)
