"""The files that one round's command puts into the run, and that jobs may get."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from farm.action import File
from farm.coordinator.graph import LocalOutcome
from farm.coordinator.local_step import LocalStep
from farm.errors import FarmError, InputError
from farm.nightly.cell import Night
from farm.nightly.rounds import Round
from farm.publish.run import RUN_FILES, writing_to_archive

LEFTOVER_SECONDS = 60


class PackageFiles:
    def __init__(self, night: Night, own_round: Round) -> None:
        # By path within the run's folder.
        self.paths: list[str] = []
        self._night, self._run, self._round = night, night.run, own_round
        # Rounds run side by side, and upstream gives their packages one name. So each has its own folder.
        self._prefix = "" if own_round.is_whole_tree else f"{own_round.package_path}/"
        self._given_to_jobs: dict[str, File] = {}

    def make(self, command: Sequence[str], log: Path, variables: Mapping[str, str]) -> None:
        run, folder = self._run, self._run.folder / self._prefix
        with writing_to_archive(run.folder.parent):
            folder.mkdir(parents=True, exist_ok=True)
        with run.recording_changes(lambda path: path.startswith(self._prefix)) as changed:
            self._night.commands.run(
                command,
                self._round.tree.folder,
                log,
                leftover_seconds=LEFTOVER_SECONDS,
                variables={**variables, "FARM_NIGHTLY_RUN": str(folder)},
            )
        # Other steps write to these two folders meanwhile.
        paths = {*self.paths, *(path for path in changed if not path.startswith(("jobs/", "logs/")))}
        run.note_packaged(paths)
        self.paths = sorted(paths & run.packaged.keys())
        if taken := sorted(set(self.paths).intersection(RUN_FILES)):
            raise InputError(
                f"The command wrote {taken[0]} into the run, where farm writes its own. Rename it."
            )

    def give_to_jobs(self) -> LocalOutcome:
        build, own_round = self._night.build, self._round
        if not self.paths:
            which = "command" if own_round.tree.command else "package command"
            build.warn(f"The {which} of {own_round.package_scope} has put no file into $FARM_NIGHTLY_RUN.")
        if own_round.package_step in self._night.awaited:
            self._given_to_jobs = {
                path: build.snapshot.add_file(self._run.folder / path) for path in self.paths
            }
        return LocalOutcome(
            outputs={
                f"{own_round.package_path}/{path.removeprefix(self._prefix)}": file
                for path, file in self._given_to_jobs.items()
            }
        )

    def check_what_jobs_got(self) -> None:
        for path, file in self._given_to_jobs.items():
            if self._run.packaged.get(path) != file.digest:
                raise FarmError(
                    f"{self._run.folder / path} was changed after jobs had received it. "
                    "Let only one package command write it."
                )


class PackageStep(NamedTuple):
    """A round's package, whichever command makes it. Jobs wait for `step`."""

    round: Round
    step: LocalStep
    files: PackageFiles
