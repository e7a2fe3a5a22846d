"""The producer behind `farm nightly`. It adds a night's steps, each with those that it waits for."""

import contextlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from farm.action import without_host_headers
from farm.cann.plan.plan import shared_script_warnings
from farm.coordinator.build import Build
from farm.coordinator.graph import Target
from farm.coordinator.local_step import LocalStep
from farm.errors import InputError
from farm.jobs.placement import Hosts
from farm.jobs.steps import ReadJobs, add_jobs, read_jobs
from farm.kernels.steps import CompileOptions
from farm.kernels.submit import lock_roots
from farm.kernels.toolkit_choice import ToolkitChoice, choose_toolkit
from farm.nightly.cell import Cell
from farm.nightly.packaging import Package
from farm.nightly.selection import unmatched_patterns
from farm.nightly.work import NightWork
from farm.publish.locks import tree_lock, wait_for_publishing_in
from farm.publish.run import Run
from farm.system.commands import Commands


class Matrix:
    def __init__(
        self, build: Build, work: NightWork, options: CompileOptions, run: Run, commands: Commands
    ) -> None:
        self._build, self._work, self._options = build, work, options
        self._run, self._commands = run, commands
        rows = [
            [
                Cell(build, tree, soc, self._prepare, run.log(f"prepare/{tree.label}.{soc}"))
                for soc in tree.socs
            ]
            for tree in work.trees
        ]
        self.cells = [cell for row in rows for cell in row]
        self.packages = [Package(build, row, run, commands) for row in rows if row[0].tree.package]
        reading = [LocalStep("prepare", file.name, partial(self._read, file)) for file in work.jobs]
        self.preparations = [*(cell.preparing for cell in self.cells), *reading]
        self._awaitable = [*(cell.kernels for cell in self.cells), *(one.step for one in self.packages)]
        # By the name that trees give them.
        self._toolkits: dict[str | None, ToolkitChoice] = {}
        self._read_jobs: list[ReadJobs] = []

    def produce(self, held: contextlib.ExitStack) -> None:
        """The trees' locks go into `held`."""
        build = self._build
        for step in (*self.preparations, *self._awaitable):
            build.add(step)
        build.accept_input()
        folders = [tree.folder for tree in self._work.trees if tree.folder.is_dir()]
        # One order for all nightlies, so that two cannot each hold a tree that the other waits for.
        for folder in sorted(folders, key=lambda folder: (folder.stat().st_ino, folder.stat().st_dev)):
            held.enter_context(tree_lock(folder, build.say, alone=True))
            wait_for_publishing_in(folder, build.say)
        for wanted in dict.fromkeys(cell.tree.toolkit for cell in self.cells):
            socs = sorted({cell.soc for cell in self.cells if cell.tree.toolkit == wanted})
            self._toolkits[wanted] = choose_toolkit(build.services, socs, build.say, wanted)
        # The build runs its own steps one at a time, in this order.
        for step in self.preparations:
            build.start(step)
        build.wait_for(self.preparations[-1])
        # Only now, since a prepare command may delete any output root.
        lock_roots(build, [cell.root for cell in self.cells if cell.root])
        build.check_at_end(self._run.check)
        awaited = {name for read in self._read_jobs for job in read.jobs for name in job.after}
        for cell in self.cells:
            cell.publish(is_awaited=cell.kernels.step.name in awaited)
        # A package command may use what the jobs have made.
        before = [*(cell.kernels for cell in self.cells), *self._add_jobs()]
        for number, package in enumerate(self.packages):
            package.start(before, self.packages[:number], is_awaited=package.step.step.name in awaited)

    def _prepare(self, cell: Cell) -> None:
        row = [one for one in self.cells if one.tree is cell.tree]
        with self._run.command():
            cell.prepare(self._commands)
        plan = cell.make_plan()
        if cell is row[-1] and all(one.planner for one in row):
            self._check_patterns(row)
        cell.join(plan, self._toolkits[cell.tree.toolkit], self._options)
        if cell is row[-1] and not cell.tree.prepare:
            for warning in shared_script_warnings([one.plan for one in row if one.plan]):
                self._build.warn(f"{cell.tree.label}: {warning}")

    def _read(self, file: Path) -> None:
        """A prepare command may have changed the job file, and what its patterns match."""
        if jobs := self._work.jobs_now(file):
            self._read_jobs.append(read_jobs(self._build, jobs))
            for warning in self._work.stale_input_warnings(jobs):
                self._build.warn(warning)

    def _check_patterns(self, row: Sequence[Cell]) -> None:
        """A slip in `ops` would ship less than was meant. An operator that is excluded may just have gone."""
        tree, planners = row[0].tree, [cell.planner for cell in row if cell.planner]
        is_partial = bool(self._work.only)
        for pattern, text in unmatched_patterns(tree, planners, is_partial=is_partial):
            if pattern in tree.ops and not is_partial:
                raise InputError(text)
            self._build.warn(text)

    def _add_jobs(self) -> list[Target]:
        """Returns those that do not wait for a package, even through others."""
        early: list[Target] = []
        steps, no_cache = {one.step.name: one for one in self._awaitable}, self._options.cache != "use"
        chosen = {wanted: without_host_headers(toolkit.id) for wanted, toolkit in self._toolkits.items()}
        # If all trees have one toolkit, the jobs that test them get it too.
        if len(set(chosen.values())) == 1 and not self._build.settings.toolkit:
            chosen[None] = next(iter(chosen.values()))
        hosts = Hosts(self._build, [job for read in self._read_jobs for job in read.jobs], chosen)
        for read in self._read_jobs:
            late = {package.step.step.name for package in self.packages}
            output = self._run.folder / "jobs" / read.jobs[0].file.stem
            targets = add_jobs(
                self._build,
                read,
                output,
                hosts,
                no_cache=no_cache,
                night_steps=steps,
                may_be_added=self._run.lists,
            )
            for job, target in zip(read.jobs, targets, strict=True):
                if late.isdisjoint(job.after):
                    early.append(target)
                else:
                    late.add(job.name)
        return early
