"""A step that the coordinator runs itself. Every report shows it, and other steps can wait for it."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from farm.board.messages import Needs
from farm.coordinator.graph import LocalOutcome, Publishing, Step, Target
from farm.coordinator.recorder import Role
from farm.errors import InputError
from farm.journal import StepState
from farm.system.commands import CommandFailed


class LocalStep(Target):
    """Work that runs after `Build.start`. Bad input fails this step alone; other errors end the build."""

    def __init__(
        self,
        verb: str,
        scope: str,
        work: Callable[[], LocalOutcome | None],
        *,
        log_file: Path | None = None,
        role: Role = "work",
    ) -> None:
        self.step = Step(f"{verb} {scope}", Needs(kind="job"), _no_action, 0, work=self._run, role=role)
        super().__init__(verb, scope, [self.step])
        self.step.log_file = str(log_file or "")
        self.has_ended = threading.Event()
        self._work = work

    @property
    def state(self) -> StepState:
        return self.step.record.state if self.step.is_added else "waiting"

    @property
    def seconds(self) -> float:
        return 0 if self.state == "waiting" else self.step.record.seconds

    def deliver(self) -> Publishing | None:
        self.has_ended.set()
        return None

    def give_up(self) -> Publishing | None:
        return self.deliver()

    def _run(self) -> LocalOutcome:
        try:
            return self._work() or LocalOutcome()
        except CommandFailed as error:
            return LocalOutcome("timed_out" if error.timed_out else "failed", str(error), error.tail)
        except InputError as error:
            return LocalOutcome("failed", str(error))


def _no_action() -> NoReturn:
    raise AssertionError("a local step never goes to the board")
