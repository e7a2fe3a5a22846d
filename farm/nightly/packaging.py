"""Runs a tree's `package` command between two checks of its kernels, and notes what it has archived."""

import contextlib
from collections.abc import Sequence

from farm.action import File
from farm.coordinator.build import Build
from farm.coordinator.graph import LocalOutcome, Step, Target
from farm.coordinator.local_step import LocalStep
from farm.errors import FarmError, InputError
from farm.journal import UNSUCCESSFUL
from farm.nightly.cell import Cell
from farm.publish.folder import FolderChanged
from farm.publish.run import RUN_FILES, Run
from farm.system.commands import Commands

LEFTOVER_SECONDS = 60


class Package:
    def __init__(self, build: Build, cells: Sequence[Cell], run: Run, commands: Commands) -> None:
        self.tree = cells[0].tree
        self.log = run.log(f"package/{self.tree.label}")
        self.step = LocalStep("package", self.tree.label, self._make, log_file=self.log)
        # By path within the run's folder.
        self.files: list[str] = []
        self._build, self._cells, self._run, self._commands = build, cells, run, commands
        self._earlier: Sequence[Package] = ()
        self._is_awaited = False
        self._given_to_jobs: dict[str, File] = {}

    def start(self, after: Sequence[Target], earlier: Sequence["Package"], *, is_awaited: bool) -> None:
        """It runs again if one of the steps before it is redone and then comes out differently."""
        self._earlier, self._is_awaited = earlier, is_awaited
        self._build.start(self.step, after=[*after, *(package.step for package in earlier)])
        self._build.check_at_end(self._check_what_jobs_got)

    def _make(self) -> LocalOutcome:
        if lacking := [cell.soc for cell in self._cells if cell.kernels.state != "built"]:
            return LocalOutcome("skipped", f"not every kernel was built and checked for {', '.join(lacking)}")
        if failed := _failures_after([cell.kernels.step for cell in self._cells]):
            return LocalOutcome("skipped", f"{min(failed)}, which waited for its kernels, has failed")
        self._build.say(f"Packaging {self.tree.label}.")
        try:
            self._check("before it was packaged")
            self._warn_of_other_socs()
            self._run_command()
            self._check("while it was packaged")
        except FolderChanged as error:
            return LocalOutcome("failed", str(error))
        if not self.files:
            self._build.warn(
                f"The package command of {self.tree.label} has put no file into $FARM_NIGHTLY_RUN."
            )
        if self._is_awaited:
            self._given_to_jobs = {
                path: self._build.snapshot.add_file(self._run.folder / path) for path in self.files
            }
        outputs = {f"packages/{self.tree.label}/{path}": file for path, file in self._given_to_jobs.items()}
        return LocalOutcome(outputs=outputs)

    def _run_command(self) -> None:
        assert self.tree.package
        with self._run.command() as changed, contextlib.ExitStack() as even_if_it_fails:
            for root in (cell.root for cell in self._cells if cell.root):
                even_if_it_fails.callback(root.note_added_by_package)
            self._commands.run(
                self.tree.package,
                self.tree.folder,
                self.log,
                leftover_seconds=LEFTOVER_SECONDS,
                variables=self._cells[0].command_variables(),
            )
        # Other steps write to these two folders meanwhile.
        files = {*self.files, *(path for path in changed if not path.startswith(("jobs/", "logs/")))}
        self._run.note_packaged(files)
        self.files = sorted(files & self._run.packaged.keys())
        if taken := sorted(set(self.files).intersection(RUN_FILES)):
            raise InputError(
                f"The command wrote {taken[0]} into the run, where farm writes its own. Rename it."
            )
        for other in self._earlier:
            for path in sorted(set(other.files).intersection(self.files)):
                other.files.remove(path)
                self._build.warn(
                    f"The package command of {self.tree.label} has changed {path} of {other.tree.label}."
                )

    def _check_what_jobs_got(self) -> None:
        for path, file in self._given_to_jobs.items():
            if self._run.packaged.get(path) != file.digest:
                raise FarmError(
                    f"{self._run.folder / path} was changed after jobs had received it. "
                    "Let only one package command write it."
                )

    def _warn_of_other_socs(self) -> None:
        roots = {cell.root.path for cell in self._cells if cell.root}
        for root in sorted(set(min(roots).parents[1].glob("*/bin")) - roots):
            if any(root.glob("*/*/*.o")):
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
