"""One night from start to end: build, package, compare and archive."""

import contextlib
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from farm.coordinator.build import Producer
from farm.errors import Cancelled, Exit, FarmError
from farm.jobs.job import Job
from farm.journal import Journal, StepRecord
from farm.kernels.steps import CompileOptions
from farm.nightly.archive import Archive
from farm.nightly.changes import RESULTS_FILE, Changes, Slower, compare, last_results, results_of
from farm.nightly.config import Nightly
from farm.nightly.hooks import local_step, recording
from farm.nightly.manifest import MANIFEST_FILE, CellManifest, describe_cell, manifest_of
from farm.nightly.matrix import Matrix
from farm.nightly.summary import NightlySummary
from farm.services import Services
from farm.system.commands import Commands
from farm.system.crashes import as_farm_error
from farm.system.files import write_atomically


class NightlyRun:
    """The archive must be held for as long as this is used."""

    def __init__(
        self, nightly: Nightly, archive: Archive, services: Services, say: Callable[[str], None]
    ) -> None:
        self._nightly, self._archive, self._services, self._say = nightly, archive, services, say
        self._run = archive.begin_run()
        self._variables = {"FARM_NIGHTLY_RUN": str(self._run.folder)}
        if services.simulate:
            self._variables["FARM_NIGHTLY_SIMULATED"] = "1"
        self._packaging = {
            tree.label: local_step("package", tree.label) for tree in nightly.tree if tree.package
        }

    def run(
        self, jobs: Mapping[Path, list[Job]], options: CompileOptions, build: Callable[[Producer], Journal]
    ) -> NightlySummary:
        commands = Commands(self._nightly.command_timeout, self._variables)
        matrix = Matrix(self._nightly.tree, jobs, options, self._run, commands)
        try:
            journal = build(matrix.produce)
        finally:
            commands.stop()
        try:
            return self._finish(journal, matrix)
        except Exception as cause:
            # The build's journal is closed already, and must not call this night a success.
            # The command exits with this error's code even if kernels failed, so the journal says the same.
            error = as_farm_error(cause)
            journal.build.end(error.exit_code, error)
            with contextlib.suppress(FarmError):
                self._services.journals.conclude(journal)
            raise error from None

    def _finish(self, journal: Journal, matrix: Matrix) -> NightlySummary:
        cells = [describe_cell(cell, journal) for cell in matrix.cells]
        try:
            self._package(cells)
        except KeyboardInterrupt:
            journal.error = Cancelled("Interrupted.")
        self._amend(journal, [*matrix.local_steps, *self._packaging.values()])
        summary = NightlySummary(self._run.folder, journal, self._compare(journal, matrix))
        self._save_to_archive(summary, cells)
        return summary

    def _package(self, cells: Sequence[CellManifest]) -> None:
        commands = Commands(self._nightly.command_timeout, self._variables)
        for tree in self._nightly.tree:
            if not tree.package:
                continue
            step = self._packaging[tree.label]
            if lacking := [cell.soc for cell in cells if cell.tree == tree.label and not cell.complete]:
                step.state, step.message = "skipped", f"not every kernel was built for {', '.join(lacking)}"
                continue
            self._say(f"Packaging {tree.label}.")
            with recording(step):
                commands.run(tree.package, tree.folder, self._run.log(f"package/{tree.label}"))

    def _amend(self, journal: Journal, local_steps: Sequence[StepRecord]) -> None:
        """Makes the build's journal that of the whole night, in the store too."""
        build = journal.build
        for number, step in enumerate(local_steps, len(journal.steps)):
            journal.steps[number] = step.model_copy(update={"number": number})
        journal.conclude()
        try:
            self._services.journals.conclude(journal)
        except FarmError as error:
            if not build.error:
                build.warnings.append(f"The store's journal lacks the prepare and package steps. {error}")
                self._say(f"warning: {build.warnings[-1]}")

    def _compare(self, journal: Journal, matrix: Matrix) -> Changes:
        since, earlier = last_results(self._archive.runs())
        unlisted = {step.scope for step in matrix.local_steps if step.state != "built" or journal.build.error}
        if journal.build.error:
            unlisted |= {key.scope for key, _ in earlier.standings}
        results = results_of(journal.work, earlier, unlisted)
        # Nobody is alerted to an interrupted night's changes, so the next night must still report them.
        if journal.build.state != "cancelled":
            write_atomically(self._run.folder / RESULTS_FILE, results.model_dump_json().encode())
        slower = Slower(self._nightly.slower_ratio, self._nightly.slower_seconds)
        return compare(since, earlier, results, slower)

    def _save_to_archive(self, summary: NightlySummary, cells: Sequence[CellManifest]) -> None:
        packages = {tree: step.state for tree, step in self._packaging.items()}
        manifest = manifest_of(self._run.name, summary.journal, cells, packages)
        files = {
            **summary.files(),
            MANIFEST_FILE: json.dumps(manifest.model_dump(mode="json"), indent=2) + "\n",
        }
        for name, text in files.items():
            write_atomically(self._run.folder / name, text.encode())
        if summary.journal.build.exit_code == Exit.OK:
            self._archive.point_latest_at(self._run)
        if summary.journal.build.state != "cancelled":
            self._archive.prune(self._nightly.keep)
