"""Preparing a tree as the first step of a build."""

import contextlib

from farm.coordinator.build import Build
from farm.coordinator.graph import LocalOutcome
from farm.coordinator.local_step import LocalStep
from farm.errors import Exit, FarmError, InputError
from farm.kernels.prepare import Preparation, prepare
from farm.kernels.prepare_failure import PreparingFailed
from farm.kernels.prepare_runner import PrepareRunner
from farm.kernels.selection import Selection


def prepare_in(build: Build, selection: Selection, preparation: Preparation) -> Selection | None:
    """Returns the selection in the prepared tree. None if the user's code has failed the step."""
    root, settings = selection.state.tree.root, build.settings
    runner = PrepareRunner(
        root, selection.state.env, settings, settings.preparing_log(build.record.id), build.say
    )
    prepared: list[Selection] = []
    errors: list[FarmError] = []

    def stored_log() -> str | None:
        with contextlib.suppress(FarmError):
            return build.services.store.put(runner.text().encode())[0]
        return None

    def work() -> LocalOutcome:
        try:
            prepared.append(prepare(selection, preparation, runner))
        except PreparingFailed as error:
            if error.exit_code == Exit.BAD_INPUT:
                more = f"{error.diagnostics}\n`farm logs {build.record.id}` shows all of it."
                errors.append(InputError(f"Cannot prepare {root}: {error}\n{more}"))
            return _failure(error, error.diagnostics, stored_log())
        except FarmError as error:
            errors.append(error)
            return _failure(error, "", stored_log())
        return LocalOutcome(log=stored_log())

    build.at_end(runner.stop)
    build.say(f"Preparing {root}: farm will {preparation.what}. {preparation.why}")
    scope = ",".join(selection.socs) or root.name
    build.add(step := LocalStep("prepare", scope, work, log_file=runner.log, role="preparation"))
    build.start(step)
    if not preparation.only_copies:
        build.accept_input()
    build.wait_for(step)
    if errors:
        raise errors[0]
    return prepared[0] if prepared else None


def _failure(error: FarmError, diagnostics: str, log: str | None) -> LocalOutcome:
    return LocalOutcome(
        "error" if error.exit_code == Exit.FARM else "failed", str(error), diagnostics, log=log
    )
