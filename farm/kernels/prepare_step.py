"""Preparing a tree as the first step of a build."""

from farm.coordinator.build import Build
from farm.coordinator.local_step import LocalStep
from farm.errors import Cancelled, Exit, FarmError, InputError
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
    step = LocalStep("prepare", ",".join(selection.socs) or root.name, build.report, is_preparation=True)
    build.at_end(runner.stop)
    build.add(step)
    step.begin(runner.log)
    build.say(f"Preparing {root}: farm will {preparation.what}. {preparation.why}")
    if not preparation.only_copies:
        build.accept_input()

    def stored_log() -> str | None:
        try:
            return build.services.store.put(runner.text().encode())[0]
        except FarmError:
            return None

    try:
        selection = prepare(selection, preparation, runner)
    except PreparingFailed as error:
        step.end(
            "error" if error.exit_code == Exit.FARM else "failed", str(error), error.diagnostics, stored_log()
        )
        if error.exit_code != Exit.BAD_INPUT:
            return None
        raise InputError(
            f"Cannot prepare {root}: {error}\n{error.diagnostics}\n"
            f"`farm logs {build.record.id}` shows all of it."
        ) from None
    except FarmError as error:
        if not isinstance(error, Cancelled):
            step.end("failed" if isinstance(error, InputError) else "error", str(error), log=stored_log())
        raise
    step.end("built", log=stored_log())
    return selection
