"""The producer behind `farm nightly`. It adds a night's steps, and lets the trees run side by side."""

import contextlib
from concurrent.futures import as_completed
from functools import partial
from itertools import groupby
from pathlib import Path

from farm.action import without_host_headers
from farm.coordinator.graph import Target
from farm.coordinator.local_step import LocalStep
from farm.jobs.placement import Hosts
from farm.jobs.steps import ReadJobs, add_jobs, read_jobs
from farm.kernels.toolkit_choice import choose_toolkit
from farm.nightly.cell import Night
from farm.nightly.rounds import Round
from farm.nightly.tree_steps import CommandTree, OperatorTree, TreeSteps
from farm.nightly.work import NightWork
from farm.publish.locks import tree_lock, wait_for_publishing_in
from farm.system.threads import in_background


class Matrix:
    def __init__(self, night: Night, work: NightWork) -> None:
        self._night, self._build, self._work = night, night.build, work
        self._trees = [
            self._steps_of(list(own)) for _, own in groupby(work.rounds, lambda one: one.tree.label)
        ]
        self.cells = [cell for tree in self._trees for cell in tree.cells]
        self.cells_by_tree, self.snapshot = [tree.cells for tree in self._trees], night.build.snapshot
        self.packages = [package for tree in self._trees for package in tree.packages]
        self._final_packages = [tree.final_package for tree in self._trees if tree.final_package]
        self._reading = [LocalStep("prepare", file.name, partial(self._read, file)) for file in work.jobs]
        # Until such a step has succeeded, its scope may have more steps than the night knows of.
        self.first_steps = [*(cell.first_step for cell in self.cells), *self._reading]
        self._awaitable = [*(cell.kernels for cell in self.cells), *(one.step for one in self.packages)]
        self._read_jobs: dict[Path, ReadJobs] = {}

    def produce(self, held: contextlib.ExitStack) -> None:
        """The trees' locks go into `held`."""
        build = self._build
        for step in (*self.first_steps, *self._awaitable):
            build.add(step)
        build.accept_input()
        folders = [tree.folder for tree in self._work.trees if tree.folder.is_dir()]
        # One order for all nightlies, so that two cannot each hold a tree that the other waits for.
        for folder in sorted(folders, key=lambda folder: (folder.stat().st_ino, folder.stat().st_dev)):
            held.enter_context(tree_lock(folder, build.say, alone=True))
            wait_for_publishing_in(folder, build.say)
        for wanted in dict.fromkeys(cell.round.toolkit for cell in self.cells):
            socs = sorted({cell.soc for cell in self.cells if cell.round.toolkit == wanted})
            self._night.toolkits[wanted] = choose_toolkit(build.services, socs, build.say, wanted)
        # Before any tree is prepared, so that neither the order nor a failure of that changes the list.
        for cell in self.cells:
            cell.toolkit = cell.choice.id_for(cell.soc)
        build.describe(toolkits=[cell.toolkit for cell in self.cells])
        build.check_at_end(self._night.run.check)
        for package in self.packages:
            build.check_at_end(package.files.check_what_jobs_got)
        trees = [in_background(partial(tree.run, self._reading)) for tree in self._trees]
        for ended in as_completed([*trees, in_background(self._run_jobs_and_final_packages)]):
            ended.result()

    def _steps_of(self, rounds: list[Round]) -> TreeSteps:
        if rounds[0].tree.command:
            return CommandTree(self._night, rounds, holds_tests=self._work.may_have_tests_in(rounds[0].tree))
        return OperatorTree(self._night, rounds, is_partial=bool(self._work.only))

    def _run_jobs_and_final_packages(self) -> None:
        for step in self._reading:
            self._build.start(step, after=[one for tree in self._trees for one in tree.before_reading_jobs])
            self._build.wait_for(step)
        finals = self._final_packages
        others = [step for step in self._awaitable if all(step is not one.step for one in finals)]
        # A final package's command may use what the jobs and the other trees have made.
        before = [*others, *self._add_jobs()]
        for number, package in enumerate(finals):
            package.start(before, finals[:number])

    def _read(self, file: Path) -> None:
        """A prepare command may have changed the job file, and what its patterns match."""
        if jobs := self._work.jobs_now(file):
            self._read_jobs[file] = read_jobs(self._build, jobs)
            self._night.awaited.update(name for job in jobs for name in job.after)
            for warning in self._work.stale_input_warnings(jobs):
                self._build.warn(warning)

    def _add_jobs(self) -> list[Target]:
        """Returns those that do not wait for a final package, even through others."""
        night, reads = self._night, self._read_jobs.values()
        early: list[Target] = []
        steps, no_cache = {one.step.name: one for one in self._awaitable}, night.options.cache != "use"
        chosen = {wanted: without_host_headers(toolkit.id) for wanted, toolkit in night.toolkits.items()}
        # If all trees have one toolkit, the jobs that test them get it too.
        if len(set(chosen.values())) == 1 and not self._build.settings.toolkit:
            chosen[None] = next(iter(chosen.values()))
        hosts = Hosts(self._build, [job for read in reads for job in read.jobs], chosen)
        for read in reads:
            late = {package.step.step.name for package in self._final_packages}
            output = night.run.folder / "jobs" / read.jobs[0].file.stem
            targets = add_jobs(
                self._build,
                read,
                output,
                hosts,
                no_cache=no_cache,
                night_steps=steps,
                may_be_added=night.run.lists,
            )
            for job, target in zip(read.jobs, targets, strict=True):
                if late.isdisjoint(job.after):
                    early.append(target)
                else:
                    late.add(job.name)
        return early
