"""Finds a step's log: on the board while it runs, and then in the store or in a nightly's run."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from farm.board.messages import LogSoFar
from farm.journal import UNSUCCESSFUL, BuildRecord, StepRecord
from farm.publish.run import read_run
from farm.publish.run_manifest import read_manifest
from farm.report.saved_journal import failure_log
from farm.report.step_logs import log_text, readable
from farm.status import FarmStatus
from farm.system.logging import redact
from farm.system.text import printable


class LogReader:
    def __init__(self, status: FarmStatus) -> None:
        self._status = status

    def texts(
        self, build: BuildRecord, steps: Sequence[StepRecord]
    ) -> Iterator[tuple[StepRecord, str | None]]:
        running = self.so_far(build, steps)
        for step in steps:
            log = running.get(step.number)
            yield step, (readable(log.as_text()) or None) if log else self.whole(build, step)

    def so_far(self, build: BuildRecord, steps: Sequence[StepRecord]) -> dict[int, LogSoFar]:
        """Of those that are running, by their numbers."""
        local = (step for step in steps if step.state == "running" and step.log_file)
        files = {step.number: LogSoFar("", 0, (self.whole(build, step) or "").encode()) for step in local}
        return files | self._status.logs_on_board(build, steps)

    def whole(self, build: BuildRecord, step: StepRecord) -> str | None:
        if (file := self._local_file(build, step)) and file.is_file():
            return printable(redact(file.read_text("utf-8", "backslashreplace")))
        if step.state == "running" or (step.stopped and not step.log):
            return readable(self._status.last_log(build, step) or "") or None
        return log_text(self._status.store_with([step.log], step.pack), step)

    def _local_file(self, build: BuildRecord, step: StepRecord) -> Path | None:
        if step.is_preparation and not step.log:
            return self._status.settings.preparing_log(os.path.basename(build.id))
        return _in_its_run(build, step)


def _in_its_run(build: BuildRecord, step: StepRecord) -> Path | None:
    """Others can write a journal, so it must not lead to just any file of this host."""
    run = Path(build.run)
    may_have_file = build.run and (step.log_file or step.state in UNSUCCESSFUL)
    if not (may_have_file and (read_run(run) or read_manifest(run))):
        return None
    file = Path(step.log_file or failure_log(run, step)).resolve()
    return file if file.is_relative_to(run.resolve() / "logs") and os.access(file, os.R_OK) else None
