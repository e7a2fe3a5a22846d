"""`farm status`: lists builds, or shows one."""

import time
from collections.abc import Iterator

import click

from farm.cli.common import options
from farm.cli.common.options import echo_json
from farm.cli.common.status import complete_build, farm_status
from farm.journal import Journal
from farm.report.formatting import describe_keys, full_name, keys_json
from farm.report.summary import summary_json, summary_text
from farm.report.tables import build_json, builds_table, moment, table
from farm.system.text import duration, printable


@click.command("status")
@click.argument("build", required=False, shell_complete=complete_build)
@click.option(
    "--limit", type=click.IntRange(1), default=20, metavar="N", help="How many builds to list. [20]"
)
@options.as_json
def command(build: str | None, limit: int, as_json: bool) -> None:
    """List running and recent builds, or show one.

    BUILD is an id, a unique part of one, or "last".

    \b
    Example:
      farm status
      farm status last --json
    """
    status = farm_status()
    if build is not None:
        _show(status.journal(status.journals.find(build)), as_json)
    elif as_json:
        echo_json({"builds": list(map(build_json, status.builds(limit)))})
    elif builds := status.builds(limit):
        click.echo(builds_table(builds))
    else:
        click.echo(f"No build is in the store at {status.store.backend.address}.")


def _show(journal: Journal, as_json: bool) -> None:
    if as_json:
        steps = [
            step.model_dump(exclude={"diagnostics", "log", "slot_uses"})
            | {"tiling_keys": keys_json(step.tiling_keys)}
            for step in journal.steps.values()
        ]
        echo_json(build_json(journal.build) | summary_json(journal) | {"steps": steps})
    else:
        click.echo(printable("\n".join(_lines(journal))))


def _lines(journal: Journal) -> Iterator[str]:
    build = journal.build
    yield f"{build.command} {build.title}, started {moment(build.started)} by {build.owner}"
    if build.toolkit:
        yield f"Toolkit: {build.toolkit}"
    yield from (f"warning: {warning}" for warning in build.warnings)
    yield summary_text(journal)
    if build.error:
        yield f"error: {build.error}"
    if build.current_state == "abandoned":
        yield f"Its coordinator has been silent since {moment(build.updated)}. Build again to finish it."
    if build.current_state == "running":
        yield from _running_lines(journal)


def _running_lines(journal: Journal) -> Iterator[str]:
    if journal.build.seconds_left is not None:
        yield f"About {duration(journal.build.seconds_left)} left."
    now = time.time()
    running = sorted((s for s in journal.work if s.state == "running"), key=lambda step: step.started or 0)
    columns = 4 if any(step.tiling_keys for step in running) else 3
    rows = [
        (full_name(s), s.worker, duration(max(0, now - (s.started or now))), describe_keys(s.tiling_keys))[
            :columns
        ]
        for s in running
    ]
    if rows:
        yield "\n" + table(("RUNNING", "WORKER", "FOR", "TILING KEYS")[:columns], rows)
