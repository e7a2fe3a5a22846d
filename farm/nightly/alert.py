"""Runs `on_failure`, even when the archive's disk or the temporary one is full."""

import contextlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from farm.errors import Cancelled, FarmError
from farm.nightly.config import Nightly
from farm.nightly.summary import SUMMARY_JSON, SUMMARY_TEXT
from farm.publish.run import read_run
from farm.system import host
from farm.system.commands import CommandFailed, Commands
from farm.system.crashes import as_farm_error
from farm.system.logging import redact
from farm.system.temporary import ROOM_NEEDED, temporary_folder
from farm.system.text import printable


@dataclass(frozen=True)
class Alert:
    nightly: Nightly
    file: Path
    say: Callable[[str], None]

    def of_run(self, run: Path) -> None:
        archived = read_run(run)
        # What the command puts there is pruned with the run.
        with (
            contextlib.suppress(FarmError),
            archived.recording_changes() if archived else contextlib.nullcontext(),
        ):
            self._send(run, {})

    def of_error(self, error: FarmError) -> None:
        """For a night that has no summary in the archive, which may be the very thing that is broken."""
        message = printable(redact(str(error)))
        summary = {"version": 1, "exit_code": error.exit_code, "error": message}
        self._send(None, {SUMMARY_TEXT: f"error: {message}\n", SUMMARY_JSON: json.dumps(summary)})

    def _send(self, run: Path | None, summaries: Mapping[str, str]) -> None:
        if not self.nightly.on_failure:
            return
        try:
            with temporary_folder() as temporary:
                for name, text in summaries.items():
                    (temporary / name).write_text(text, "utf-8")
                self._run(self.nightly.on_failure, run or temporary, temporary)
        except CommandFailed as error:
            self.say(f"warning: on_failure did not succeed: {error}\n{error.tail}".rstrip())
        except Cancelled:
            raise
        except (FarmError, OSError) as error:
            self.say(f"warning: on_failure could not be run: {as_farm_error(error)}")

    def _run(self, command: list[str], run: Path, temporary: Path) -> None:
        variables = {
            "FARM_NIGHTLY_RUN": str(run),
            "FARM_NIGHTLY_SUMMARY": str(run / SUMMARY_JSON),
            "TMPDIR": str(temporary.parent),
        }
        log = (run if host.free_disk(run) > ROOM_NEEDED else temporary) / "logs/on_failure.log"
        commands = Commands(self.nightly.command_timeout, variables)
        commands.run(command, self.file.absolute().parent, log, run / SUMMARY_TEXT)
