"""A step that its producer does on this host. Every report shows it, and other steps can wait for it."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, NoReturn

from farm.action import File, StepKind
from farm.board.messages import Needs
from farm.coordinator.graph import Step, Target
from farm.errors import InputError
from farm.journal import StepState
from farm.system.commands import CommandFailed

LOCAL_WORKER = "coordinator"


class StepReport(NamedTuple):
    step: Step
    state: StepState
    message: str = ""
    diagnostics: str = ""
    seconds: float = 0
    outputs: Mapping[str, File] = {}
    log_file: Path | None = None
    # The digest of its log in the store.
    log: str | None = None


class LocalStep(Target):
    """Once it has joined a build, its producer must end it, with `running` or with `end`."""

    def __init__(
        self,
        verb: str,
        scope: str,
        report: Callable[[StepReport], None],
        kind: StepKind = "job",
        *,
        is_preparation: bool = False,
    ) -> None:
        self.step = Step(
            f"{verb} {scope}",
            Needs(kind=kind),
            _no_action,
            timeout=0,
            is_local=True,
            is_preparation=is_preparation,
        )
        super().__init__(verb, scope, [self.step])
        # For the steps that wait for it. The files must be in the build's snapshot.
        self.outputs: dict[str, File] = {}
        # As the producer knows them, which is sooner than the journal does.
        self.state: StepState = "waiting"
        self.seconds = 0.0
        self._report, self._began = report, 0.0

    @contextlib.contextmanager
    def running(self, log_file: Path | None = None) -> Iterator[None]:
        """Bad input fails this step, and the producer goes on."""
        self.begin(log_file)
        try:
            yield
        except CommandFailed as error:
            self.end("timed_out" if error.timed_out else "failed", str(error), error.tail)
        except InputError as error:
            self.end("failed", str(error))
        else:
            self.end("built")

    def begin(self, log_file: Path | None) -> None:
        self.state, self._began = "running", time.monotonic()
        self._report(StepReport(self.step, "running", log_file=log_file))

    def end(self, state: StepState, message: str = "", diagnostics: str = "", log: str | None = None) -> None:
        self.state, self.seconds = state, round(time.monotonic() - self._began, 3) if self._began else 0
        self._report(StepReport(self.step, state, message, diagnostics, self.seconds, self.outputs, log=log))


def _no_action() -> NoReturn:
    raise AssertionError("a local step is never scheduled")
