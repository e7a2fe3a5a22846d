"""`farm cancel`: ends a running build."""

import contextlib
from functools import partial

import click

from farm.cli.common import options
from farm.cli.common.status import build_argument, farm_status, poll
from farm.errors import FarmError, InputError
from farm.journal import BuildRecord
from farm.report.tables import BUILD_WORDS
from farm.store.journals import Journals

PATIENCE_SECONDS = 30


@click.command("cancel")
@build_argument
@options.yes
def command(build: str, yes: bool) -> None:
    """Stop a running build. What it has finished stays in the cache.

    At a terminal, it asks first if the build is another user's.

    \b
    Example:
      farm cancel mine
    """
    status = farm_status(build)
    journals, me = status.journals, status.settings.owner
    record = journals.find(build)
    if record.state == "running":
        if record.owner != me:
            what = f"{record.command} {record.title}"
            options.confirm(f"Build {record.id} ({what}) belongs to {record.owner}. Cancel it?", yes=yes)
        latest = poll(
            partial(_ask, journals, record, me), lambda b: b.current_state != "running", PATIENCE_SECONDS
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


def _ask(journals: Journals, record: BuildRecord, by: str) -> BuildRecord:
    """Again and again, since a Redis that evicts may lose the request, or for a moment the record."""
    journals.request_cancel(record, by)
    with contextlib.suppress(InputError):
        return journals.find(record.id)
    return record
