"""The commands of a nightly file, which run on this host: how they are recorded, and `on_failure`."""

import contextlib
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from farm.errors import FarmError, InputError
from farm.journal import StepRecord
from farm.nightly.config import Nightly
from farm.nightly.summary import SUMMARY_JSON, SUMMARY_TEXT
from farm.system.commands import CommandFailed, Commands
from farm.system.logging import redact
from farm.system.text import printable

HOST = "coordinator"


def local_step(verb: str, scope: str) -> StepRecord:
    """A step, so that every report shows it. It gets its number when it joins the journal."""
    return StepRecord(number=0, kind="job", name=f"{verb} {scope}", target=verb, scope=scope, state="not_run")


@contextlib.contextmanager
def recording(step: StepRecord) -> Iterator[None]:
    """Bad input fails this step, and the night goes on."""
    step.worker, step.started, start = HOST, time.time(), time.monotonic()
    try:
        yield
        step.state = "built"
    except CommandFailed as error:
        step.state = "timed_out" if error.timed_out else "failed"
        step.message, step.diagnostics = str(error), error.tail
    except InputError as error:
        step.state, step.message = "failed", str(error)
    finally:
        step.seconds = round(time.monotonic() - start, 3)


@dataclass(frozen=True)
class Alert:
    nightly: Nightly
    file: Path
    say: Callable[[str], None]

    def of_run(self, folder: Path) -> None:
        if not self.nightly.on_failure:
            return
        variables = {"FARM_NIGHTLY_RUN": str(folder), "FARM_NIGHTLY_SUMMARY": str(folder / SUMMARY_JSON)}
        commands, log = Commands(self.nightly.command_timeout, variables), folder / "logs/on_failure.log"
        try:
            commands.run(self.nightly.on_failure, self.file.absolute().parent, log, folder / SUMMARY_TEXT)
        except CommandFailed as error:
            self.say(f"warning: on_failure did not succeed: {error}\n{error.tail}".rstrip())

    def of_error(self, error: FarmError) -> None:
        """For a night that has no summary in the archive, which may be the very thing that is broken."""
        message = printable(redact(str(error)))
        summary = {"version": 1, "exit_code": error.exit_code, "error": message}
        with tempfile.TemporaryDirectory(prefix="farm-") as folder:
            Path(folder, SUMMARY_TEXT).write_text(f"error: {message}\n", "utf-8")
            Path(folder, SUMMARY_JSON).write_text(json.dumps(summary), "utf-8")
            self.of_run(Path(folder))
