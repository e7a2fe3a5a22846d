"""`farm cancel`: ends a running build."""

import contextlib
from functools import partial

import click

from farm.cli.common.status import build_argument, farm_status, poll
from farm.errors import FarmError, InputError
from farm.journal import BuildRecord
from farm.report.tables import BUILD_WORDS
from farm.store.journals import Journals
from farm.system.user import owner

PATIENCE_SECONDS = 30


@click.command("cancel")
@build_argument
def command(build: str) -> None:
    """Stop a running build. What it has finished stays in the cache.

    \b
    Example:
      farm cancel mine
    """
    journals = farm_status().journals
    record = journals.find(build)
    if record.state == "running":
        latest = poll(
            partial(_ask, journals, record), lambda b: b.current_state != "running", PATIENCE_SECONDS
        )
        if latest.state == "running":
            raise FarmError(
                f"Build {record.id} was told to stop, but its submitter ({record.owner}) does not answer. "
                "If it has died, the workers drop its work by themselves."
            )
        if latest.state == "cancelled":
            click.echo(f"Build {record.id} is cancelled.")
            return
        record = latest
    click.echo(f"Build {record.id} had already ended ({BUILD_WORDS[record.state]}).")


def _ask(journals: Journals, record: BuildRecord) -> BuildRecord:
    """Again and again, since a Redis that evicts may lose the request, or for a moment the record."""
    journals.request_cancel(record, owner())
    with contextlib.suppress(InputError):
        return journals.find(record.id)
    return record
