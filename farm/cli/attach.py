"""`farm attach`: follows a build that another process runs."""

import sys

import click

from farm.cli.common import options
from farm.cli.common.build import conclude
from farm.cli.common.status import build_argument, farm_status, find_journal
from farm.coordinator.recorder import Observer
from farm.errors import Exit
from farm.journal import Journal
from farm.report.formatting import describe_silence
from farm.report.progress import progress


@click.command("attach")
@build_argument
@options.as_json
def command(build: str, as_json: bool) -> None:
    """Show a build's progress and summary, and exit as the build does. Ctrl-C only detaches.

    \b
    Example:
      farm submit --detach Add MatMul
      farm attach mine
    """
    status = farm_status(build)
    journal = find_journal(status, build)
    seen = Journal(journal.build.model_copy(update={"warnings": []}))
    try:
        with progress() as observer:
            for latest in status.follow(journal):
                _show_changes(observer, seen, latest)
                seen = latest
    except KeyboardInterrupt:
        options.say(f"Detached. The build goes on, and `farm cancel {seen.build.id}` stops it.")
        if as_json:
            options.echo_json({"build": seen.build.id, "exit_code": Exit.INTERRUPTED, "error": "Detached."})
        sys.exit(Exit.INTERRUPTED)
    if seen.is_abandoned:
        seen.build.exit_code, seen.build.error = Exit.FARM, describe_silence(seen.build)
    conclude(seen, {"as_json": as_json})


def _show_changes(observer: Observer, before: Journal, now: Journal) -> None:
    for warning in now.build.warnings[len(before.build.warnings) :]:
        observer.said(f"warning: {warning}")
    observer.waiting(now.build.current_waits)
    if now.build.current_state != "running":
        return
    for number, step in now.steps.items():
        if step is not before.steps.get(number):
            observer.step_changed(step)
    # What was published before this command started would only bury the rest.
    for target in now.targets[len(before.targets) :] if before.steps else ():
        observer.target_settled(target)
    observer.ticked(now)
