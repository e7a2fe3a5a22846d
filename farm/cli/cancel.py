"""`farm cancel`: ends a running build."""

import click

from farm.cli.common.status import build_argument, farm_status, poll
from farm.coordinator.recorder import owner
from farm.errors import FarmError
from farm.report.tables import BUILD_WORDS

PATIENCE_SECONDS = 30


@click.command("cancel")
@build_argument
def command(build: str) -> None:
    """Stop a running build. What it has finished stays in the cache.

    \b
    Example:
      farm cancel last
    """
    journals = farm_status().journals
    record = journals.find(build)
    if record.state == "running":
        journals.request_cancel(record, owner())
        latest = poll(
            lambda: journals.find(record.id), lambda b: b.current_state != "running", PATIENCE_SECONDS
        )
        if latest.state == "running":
            raise FarmError(
                f"Build {record.id} was told to stop, but its coordinator ({record.owner}) does not answer. "
                "If that has died, the workers drop its work by themselves."
            )
        if latest.state == "cancelled":
            click.echo(f"Build {record.id} is cancelled.")
            return
        record = latest
    click.echo(f"Build {record.id} had already ended ({BUILD_WORDS[record.state]}).")
