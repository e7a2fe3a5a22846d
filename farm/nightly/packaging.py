"""Runs a tree's `package` command between two checks of its kernels, and notes what it has archived."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from farm.coordinator.build import Build
from farm.coordinator.graph import Step
from farm.coordinator.local_step import LocalStep
from farm.errors import FarmError, InputError
from farm.journal import UNSUCCESSFUL
from farm.nightly.archive import RUN_FILES, ArchivedRun
from farm.nightly.cell import Cell
from farm.store.checkout import has_contents
from farm.system.commands import Commands
from farm.system.files import Stamp, stamp

# Other steps write to these meanwhile.
FARMS_FOLDERS = ("jobs", "logs")
LEFTOVER_SECONDS = 60


class Package:
    def __init__(self, build: Build, cells: Sequence[Cell], run: ArchivedRun) -> None:
        self.tree = cells[0].tree
        self.step = LocalStep("package", self.tree.label, build.report)
        self.log = run.log(f"package/{self.tree.label}")
        # By path within the run's folder.
        self.files: list[str] = []
        self._was_skipped_for = ""
        self._build, self._cells, self._folder = build, cells, run.folder

    def make(self, commands: Commands, earlier: Sequence["Package"], *, is_awaited: bool) -> None:
        assert self.tree.package
        if lacking := [cell.soc for cell in self._cells if cell.kernels.state != "built"]:
            self.step.end("skipped", f"not every kernel was built and checked for {', '.join(lacking)}")
            return
        if failed := _failures_after([cell.kernels.step for cell in self._cells]):
            self._was_skipped_for = min(failed)
            self.step.end("skipped", f"{min(failed)}, which waited for its kernels, has failed")
            return
        self._build.say(f"Packaging {self.tree.label}.")
        with self.step.running(self.log):
            self._check("before it was packaged")
            self._warn_of_other_socs()
            before = _stamps(self._folder)
            commands.run(self.tree.package, self.tree.folder, self.log, leftover_seconds=LEFTOVER_SECONDS)
            self.files = sorted(
                path for path, now in _stamps(self._folder).items() if before.get(path) != now
            )
            self._make_files_safe(earlier)
            for cell in self._cells:
                cell.note_added_by_package()
            self._check("while it was packaged")
            if not self.files:
                self._build.warn(
                    f"The package command of {self.tree.label} has put no file into $FARM_NIGHTLY_RUN."
                )
            if is_awaited:
                add = self._build.snapshot.add_file
                self.step.outputs = {
                    f"packages/{self.tree.label}/{path}": add(self._folder / path) for path in self.files
                }

    def _make_files_safe(self, earlier: Sequence["Package"]) -> None:
        if taken := sorted(set(self.files).intersection(RUN_FILES)):
            raise InputError(
                f"The command wrote {taken[0]} into the run, where farm writes its own. Rename it."
            )
        for other in earlier:
            for path in sorted(set(other.files).intersection(self.files)):
                other.files.remove(path)
                self._build.warn(
                    f"The package command of {self.tree.label} has changed {path} of {other.tree.label}."
                )
        for file in (self._folder / path for path in self.files):
            # The next night would change a link's file, and with it this run.
            if not file.resolve().is_relative_to(self._folder.resolve()) or file.lstat().st_nlink > 1:
                os.replace(shutil.copy2(file, file.with_name(".farm-copy")), file)

    def check_at_the_end(self) -> None:
        """Steps may have been redone since it was made or skipped, and other commands have run."""
        if self._was_skipped_for and not _failures_after([cell.kernels.step for cell in self._cells]):
            raise FarmError(
                f"{self._was_skipped_for} failed, and then passed when it was redone. "
                f"{self.tree.label} was not packaged, so run the night again."
            )
        for name, file in self.step.outputs.items():
            path = name.removeprefix(f"packages/{self.tree.label}/")
            if not has_contents(self._folder / path, file):
                raise FarmError(
                    f"{self._folder / path} was changed after jobs had received it. "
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
    later = set(steps)
    while steps := [one for step in steps for one in step.followers if one not in later]:
        later.update(steps := list(set(steps)))
    return {step.name for step in later if step.record.state in UNSUCCESSFUL}


def _stamps(run: Path) -> dict[str, Stamp]:
    found: dict[str, Stamp] = {}
    for folder, inner, names in os.walk(run):
        if folder == str(run):
            inner[:] = set(inner).difference(FARMS_FOLDERS)
        paths = (os.path.join(folder, name) for name in names)
        found |= {os.path.relpath(path, run): stamp(path) for path in paths if os.path.isfile(path)}
    return found
