"""One tree's part of a night. Its rounds follow each other, while other trees go on beside it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from farm.cann.plan.plan import Planner, shared_script_warnings
from farm.coordinator.local_step import LocalStep
from farm.errors import InputError
from farm.kernels.submit import lock_roots
from farm.nightly.cell import Cell, Night
from farm.nightly.command_cell import CommandCell
from farm.nightly.operator_cell import OperatorCell
from farm.nightly.package_files import PackageStep
from farm.nightly.packaging import Package
from farm.nightly.rounds import Round
from farm.nightly.selection import unmatched_patterns


class TreeSteps(ABC):
    cells: Sequence[Cell]
    packages: Sequence[PackageStep]
    # The job files are read after these, since a tree's command may pull new tests.
    before_reading_jobs: Sequence[LocalStep] = ()
    # The night starts this one itself, after the jobs.
    final_package: Package | None = None

    @abstractmethod
    def run(self, reading_jobs: Sequence[LocalStep]) -> None:
        """Starts its steps in turn. Only after `reading_jobs` is it known whether jobs want their files."""


class CommandTree(TreeSteps):
    def __init__(self, night: Night, rounds: Sequence[Round], *, holds_tests: bool) -> None:
        self._build = night.build
        self.cells: Sequence[CommandCell] = [CommandCell(night, one) for one in rounds]
        self.packages = [cell.package for cell in self.cells]
        # Only if need be, since other trees' rounds wait for the job files, and a command takes hours.
        self.before_reading_jobs = [self.cells[0].first_step] if holds_tests else []

    def run(self, reading_jobs: Sequence[LocalStep]) -> None:
        for cell in self.cells:
            self._build.start(cell.first_step)
            for step in (cell.kernels, cell.package.step):
                self._build.start(step, after=[cell.first_step, *reading_jobs])
            self._build.wait_for(cell.first_step)


class OperatorTree(TreeSteps):
    def __init__(self, night: Night, rounds: Sequence[Round], *, is_partial: bool) -> None:
        self._build, self._is_partial = night.build, is_partial
        self._rounds = {
            one: [OperatorCell(night, one, soc, self._check_planned) for soc in one.socs] for one in rounds
        }
        self._packages = {
            one: Package(night, cells) for one, cells in self._rounds.items() if one.has_package
        }
        self.cells: Sequence[OperatorCell] = [cell for cells in self._rounds.values() for cell in cells]
        self.packages = [PackageStep(one.round, one.step, one.files) for one in self._packages.values()]
        self.before_reading_jobs = [cell.first_step for cell in self._rounds[rounds[0]]]
        self.final_package = self._packages.get(rounds[0]) if rounds[0].is_whole_tree else None

    def run(self, reading_jobs: Sequence[LocalStep]) -> None:
        build = self._build
        for own_round, cells in self._rounds.items():
            # A cell's kernels compile while the next is prepared.
            for cell in cells:
                build.start(cell.first_step)
                build.wait_for(cell.first_step)
            is_last = cells[-1] is self.cells[-1]
            # Only now, since a prepare command may delete any output root.
            locks = lock_roots(build, [cell.root for cell in cells if cell.root])
            for cell in cells:
                cell.publish(reading_jobs, is_last=is_last)
            steps = [cell.kernels for cell in cells]
            if (package := self._packages.get(own_round)) and package is not self.final_package:
                package.start(steps)
                steps = [package.step]
            if not is_last:
                for step in steps:
                    build.wait_for(step)
                locks.close()

    def _check_planned(self, cell: OperatorCell) -> None:
        """After a toolkit's last cell is planned, checks the `ops` patterns and the shared scripts."""
        row = [one for one in self.cells if one.round.toolkit == cell.round.toolkit]
        if cell is not row[-1]:
            return
        if all(planners := [one.planner for one in row]):
            self._check_patterns(cell.round, list(filter(None, planners)))
        if not cell.tree.prepare:
            for warning in shared_script_warnings([one.plan for one in row if one.plan]):
                self._build.warn(f"{cell.round.label}: {warning}")

    def _check_patterns(self, own_round: Round, planners: Sequence[Planner]) -> None:
        """A slip in `ops` would ship less than was meant. An operator that is excluded may just have gone."""
        for pattern, text in unmatched_patterns(own_round.tree, planners, is_partial=self._is_partial):
            if pattern in own_round.tree.ops and not self._is_partial:
                raise InputError(text)
            self._build.warn(text)
