"""Decides how a wrapped command has ended, from its status and the kernels that its output lacks."""

import threading
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from farm.cann.plan.invocation import Wanted
from farm.errors import Crash, Exit, FarmError
from farm.journal import Journal, exit_code
from farm.system.text import counted, listed

BUILT_LATER = "it failed, but a later call built the kernel"


class Loss(NamedTuple):
    """Why a kernel was not built, and the exit code that this gives."""

    reason: str
    code: Exit = Exit.FAILED


class MissingKernels:
    """The kernels, by output folder and name, whose last call has not built them. Any thread may use it."""

    def __init__(self) -> None:
        self._losses: dict[tuple[Path, str], Loss] = {}
        self._lock = threading.Lock()

    def note(self, wanted: Wanted | None, loss: Loss | None) -> None:
        """Notes a call's kernels as lost or, with no loss, as built."""
        if wanted is None:
            return
        with self._lock:
            # A call whose input JSON cannot be read is known by the name of that file.
            self._losses.pop((wanted.output, wanted.input_json.name), None)
            for name in wanted.names or [wanted.input_json.name]:
                self._losses.pop((wanted.output, name), None)
                if loss:
                    self._losses[wanted.output, name] = loss

    def now(self) -> dict[tuple[Path, str], Loss]:
        with self._lock:
            return dict(self._losses)


def describe_losses(losses: Mapping[tuple[Path, str], Loss]) -> str:
    return (
        f"The command exited with 0, but its output lacks {counted(len(losses), 'kernel')}: "
        f"{listed(list(dict.fromkeys(name for _, name in losses)))}. {next(iter(losses.values())).reason}"
    )


def conclude(journal: Journal, status: int, missing: MissingKernels, *, is_interrupted: bool) -> None:
    """Gives the journal the state, the error and the exit code that `farm wrap` ends with."""
    losses, build = missing.now(), journal.build
    names = {name for _, name in losses}
    for step in journal.failures:
        if step.name not in names:
            step.state, step.message = "not_run", BUILT_LATER
    journal.conclude()
    errors = [build.error] if build.error else []
    if status:
        errors.append(f"The command exited with {status}.")
    elif losses:
        errors.append(describe_losses(losses))
    if isinstance(journal.error, Crash):
        code, status = Exit.FARM, 0
    else:
        codes = [build.exit_code or Exit.OK, *(loss.code for loss in losses.values())]
        code = exit_code([*codes, Exit.INTERRUPTED] if is_interrupted else codes)
    build.end(code or (Exit.FAILED if status else Exit.OK), FarmError("\n".join(errors)))
    build.exit_code = status or build.exit_code
