"""One night from start to end: build and package, then compare and archive."""

import contextlib
import json
from collections.abc import Callable
from datetime import datetime, timezone

from farm.coordinator.build import Build
from farm.coordinator.local_step import LocalStep
from farm.errors import Exit
from farm.journal import Journal, StepState
from farm.kernels.steps import CompileOptions
from farm.nightly.cell import Cell, Night
from farm.nightly.changes import NightComparison
from farm.nightly.config import Nightly
from farm.nightly.matrix import Matrix
from farm.nightly.standings import RESULTS_FILE, Slower
from farm.nightly.summary import summary_files
from farm.nightly.work import NightWork
from farm.publish.archive import Archive
from farm.publish.run import Run, writing_to_archive
from farm.publish.run_manifest import MANIFEST_FILE, CellManifest, RunManifest
from farm.report.saved_journal import remember_archive, save_journal
from farm.system.commands import Commands


class NightlyRun:
    """The archive must be held for as long as this is used."""

    def __init__(
        self,
        nightly: Nightly,
        work: NightWork,
        archive: Archive,
        run: Run,
        build: Build,
        options: CompileOptions,
    ) -> None:
        self._nightly, self._work, self._archive, self._build = nightly, work, archive, build
        self._run = run
        build.record.run = str(self._run.folder)
        remember_archive(build.settings.home, archive.folder)
        variables = {"FARM_NIGHTLY_RUN": str(self._run.folder)}
        if build.services.simulate:
            variables["FARM_NIGHTLY_SIMULATED"] = "1"
        self._commands = Commands(nightly.command_timeout, variables)
        self._matrix = Matrix(Night(build, options, run, self._commands, work.rounds, bool(work.jobs)), work)

    def run(self, finish: Callable[[Journal], None]) -> Journal:
        """`finish` comes after the run is archived."""

        def produce(build: Build) -> None:
            for other in sorted(self._archive.other_files()):
                build.warn(
                    f"{other} has runs in this archive too, and `latest` may name one. Give each its own."
                )
            self._matrix.produce(held)

        def archive(journal: Journal) -> None:
            # The comparison reads the trees.
            with held:
                self._archive_or_unmark(journal)
            finish(journal)

        with contextlib.ExitStack() as held:
            return self._build.run(produce, self._stop_commands, archive)

    def _stop_commands(self) -> None:
        self._commands.stop()
        # What a command has left must be listed, or it would never be pruned.
        self._run.recordings.wait_for_all()

    def _archive_or_unmark(self, journal: Journal) -> None:
        try:
            with writing_to_archive(self._archive.folder):
                self._archive_run(journal)
        except Exception:
            # Without its manifest, it does not count as a night that finished.
            with contextlib.suppress(OSError):
                (self._run.folder / MANIFEST_FILE).unlink()
            raise

    def _archive_run(self, journal: Journal) -> None:
        folder, manifest = self._run.folder, self._manifest(journal)
        # The trees have named their roots in the order in which they were prepared.
        places = {cell.output: place for place, cell in enumerate(manifest.cells)}
        journal.build.outputs.sort(key=lambda output: (places.get(output, len(places)), output))
        journal.build.not_in_index.sort()
        slower = Slower(self._nightly.slower_ratio, self._nightly.slower_seconds)
        comparison = NightComparison(self._archive, journal, self._matrix, manifest, slower)
        journal.notes, journal.extra_json = comparison.notes(), {"run": str(folder), **comparison.as_json()}
        save_journal(folder, journal, self._build.services.store)
        files = summary_files(journal)
        # Nobody is alerted to the changes of any other night, so the next must still report them.
        if manifest.is_finished:
            files[RESULTS_FILE] = comparison.results.model_dump_json()
        files[MANIFEST_FILE] = json.dumps(manifest.model_dump(mode="json"), indent=2) + "\n"
        self._run.write(files)
        if manifest.is_finished and journal.build.exit_code == Exit.OK:
            self._archive.point_latest_at(folder)
        with contextlib.suppress(OSError):
            self._archive.prune(self._nightly.keep)

    def _manifest(self, journal: Journal) -> RunManifest:
        build, packages = journal.build, self._matrix.packages
        return RunManifest(
            run=self._run.name,
            build=build.id,
            state=build.state,
            toolkit=build.toolkit or None,
            simulated=build.simulated,
            started=datetime.fromtimestamp(build.started, timezone.utc),
            finished=datetime.fromtimestamp(build.updated, timezone.utc),
            cells=[_describe(cell, journal) for cell in self._matrix.cells],
            packages={one.round.package_scope: _state_of(one.step) for one in packages},
            # A later command may have added to an earlier one's file, or have taken it into its own.
            package_files={
                one.round.package_scope: {
                    path: d for path in one.files.paths if (d := self._run.packaged.get(path))
                }
                for one in packages
            },
            only=list(self._work.only),
        )


def _state_of(package: LocalStep) -> StepState:
    """One that never began was skipped, whatever ended the night."""
    never_began = package.state == "waiting" or (
        package.state == "not_run" and not package.step.record.stopped
    )
    return "skipped" if never_began else package.state


def _describe(cell: Cell, journal: Journal) -> CellManifest:
    compiles = (
        step for step in journal.steps.values() if step.scope == cell.scope and step.kind == "compile"
    )
    return CellManifest(
        tree=cell.round.label,
        soc=cell.soc,
        path=cell.tree.path,
        commit=cell.commit,
        toolkit=cell.toolkit,
        complete=cell.kernels.state == "built",
        output=str(cell.output) if cell.output else None,
        prepare_seconds=cell.first_step.seconds,
        compile_seconds=round(sum(step.seconds for step in compiles if step.state != "cached"), 3),
        files=cell.files,
        operators=cell.operators,
        left_out=cell.left_out,
        flags=cell.flags,
    )
