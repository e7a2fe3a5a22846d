"""Runs a tree's `package` command between two checks of its kernels."""

import contextlib
from collections.abc import Sequence

from farm.coordinator.graph import LocalOutcome, Step, Target
from farm.coordinator.local_step import LocalStep
from farm.journal import UNSUCCESSFUL
from farm.nightly.cell import Night
from farm.nightly.operator_cell import OperatorCell
from farm.nightly.package_files import PackageFiles
from farm.publish.folder import FolderChanged


class Package:
    def __init__(self, night: Night, cells: Sequence[OperatorCell]) -> None:
        """The cells are those of one round."""
        self.round = own = cells[0].round
        soc = f".{own.socs[0]}" if own.tree.is_packaged_by_soc else ""
        self.log = night.run.log(f"package/{own.label}{soc}")
        self.step = LocalStep("package", own.package_scope, self._make, log_file=self.log)
        self.files = PackageFiles(night, own)
        self._build, self._cells = night.build, cells
        self._earlier: Sequence[Package] = ()

    def start(self, after: Sequence[Target], earlier: Sequence["Package"] = ()) -> None:
        """It runs again if one of the steps before it is redone and then comes out differently."""
        self._earlier = earlier
        self._build.start(self.step, after=[*after, *(package.step for package in earlier)])

    def _make(self) -> LocalOutcome:
        if lacking := [cell.soc for cell in self._cells if cell.kernels.state != "built"]:
            return LocalOutcome("skipped", f"not every kernel was built and checked for {', '.join(lacking)}")
        # The package of one round does not wait for jobs, so their failures would skip it only by chance.
        if self.round.is_whole_tree and (
            failed := _failures_after([cell.kernels.step for cell in self._cells])
        ):
            return LocalOutcome("skipped", f"{min(failed)}, which waited for its kernels, has failed")
        self._build.say(f"Packaging {self.round.package_scope}.")
        try:
            self._check("before it was packaged")
            self._warn_of_other_socs()
            self._run_command()
            self._check("while it was packaged")
        except FolderChanged as error:
            return LocalOutcome("failed", str(error))
        return self.files.give_to_jobs()

    def _run_command(self) -> None:
        own, first = self.round, self._cells[0]
        with contextlib.ExitStack() as even_if_it_fails:
            for root in (cell.root for cell in self._cells if cell.root):
                even_if_it_fails.callback(root.note_added_by_package)
            self.files.make(
                own.expand_command(own.tree.package, first.soc), self.log, first.command_variables()
            )
        for other in self._earlier:
            for path in sorted(set(other.files.paths).intersection(self.files.paths)):
                other.files.paths.remove(path)
                self._build.warn(
                    f"The package command of {own.label} has changed {path} of {other.round.label}."
                )

    def _warn_of_other_socs(self) -> None:
        built = min(cell.root.path for cell in self._cells if cell.root)
        for root in sorted(built.parents[1].glob("*/bin")):
            if root.parent.name not in self.round.tree.socs and any(root.glob("*/*/*.o")):
                self._build.warn(
                    f"{root} holds kernels that this night has not built. Keep them out of the package."
                )

    def _check(self, when: str) -> None:
        for cell in self._cells:
            cell.check_unchanged(when)


def _failures_after(steps: list[Step]) -> set[str]:
    """Of the jobs that waited for these steps, even through other jobs."""
    later: set[Step] = set()
    while steps := list({one for step in steps for one in step.followers if not one.work} - later):
        later.update(steps)
    return {step.name for step in later if step.record.state in UNSUCCESSFUL}
