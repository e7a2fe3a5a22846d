"""`farm status`: lists builds, or shows one."""

import time
from collections.abc import Iterator

import click

from farm.cli.common import options
from farm.cli.common.options import echo_json
from farm.cli.common.status import complete_build, farm_status, find_journal
from farm.journal import Journal, StepRecord
from farm.report.formatting import (
    describe_keys,
    describe_overdue,
    describe_silence,
    describe_time_left,
    describe_time_split,
    full_name,
    keys_json,
    step_json,
    waiting_mattered,
)
from farm.report.summary import summary_json, summary_text
from farm.report.tables import build_json, builds_table, fitted_table, moment
from farm.report.timeline import Timeline
from farm.system.text import duration, fitted, printable

STEP_FIELDS = StepRecord.model_fields.keys() - {
    "diagnostics",
    "log",
    "slot_uses",
    "ticket",
    "log_file",
    "rest_of_reason",
}


@click.command("status")
@click.argument("build", required=False, shell_complete=complete_build)
@click.option(
    "--limit", type=click.IntRange(1), default=20, metavar="N", help="How many builds to list. [20]"
)
@options.local
@options.as_json
def command(build: str | None, limit: int, local: bool | None, as_json: bool) -> None:
    """List running and recent builds, or show one.

    BUILD is an id, a unique part of one, or the name or folder of a nightly's run. It can also be
    "mine" for your own latest build, or "last" for anybody's.

    \b
    Example:
      farm status
      farm status mine --json
    """
    status = farm_status(build, local=local)
    if build is not None:
        _show(find_journal(status, build), as_json)
    elif as_json:
        echo_json({"builds": list(map(build_json, status.builds(limit)))})
    elif builds := status.builds(limit):
        click.echo(builds_table(builds))
    else:
        click.echo(fitted(f"No build is in the store at {status.journals.address}. Try `farm demo`."))


def _show(journal: Journal, as_json: bool) -> None:
    timeline = Timeline(journal)
    if not as_json:
        lines = printable("\n".join(_lines(journal, timeline))).split("\n")
        # What is indented is a compiler's own line, or a command to copy.
        click.echo("\n".join(line if line.startswith(" ") else fitted(line) for line in lines))
        return
    steps = [
        step_json(step, STEP_FIELDS)
        | {
            "tiling_keys": keys_json(step.tiling_keys),
            "elapsed_seconds": step.elapsed_seconds(journal.build.updated),
        }
        for step in journal.steps.values()
    ]
    last = timeline.last_wait
    waited_for = last and step_json(last.step, {"name", "scope"}) | {
        "worker": last.worker,
        "tiling_key": last.key or None,
        "seconds_alone": last.seconds_alone,
    }
    figures = {"busy": timeline.busy, "waited_for": waited_for, "steps": steps}
    echo_json(build_json(journal.build) | summary_json(journal) | figures)


def _lines(journal: Journal, timeline: Timeline) -> Iterator[str]:
    build = journal.build
    yield f"{build.command} {build.title}, started {moment(build.started)} by {build.owner}"
    if build.run:
        yield f"Run: {build.run}"
    yield from (f"warning: {warning}" for warning in build.warnings)
    yield summary_text(journal)
    if build.time_split and not waiting_mattered(build):
        yield describe_time_split(build.time_split)
    yield from timeline.sentences()
    if build.error:
        yield f"error: {build.error}"
    if silence := describe_silence(build):
        yield silence
    if build.current_state == "running":
        yield from _running_lines(journal)


def _running_lines(journal: Journal) -> Iterator[str]:
    yield from (wait.text for wait in journal.build.waits)
    if left := describe_time_left(journal.build):
        yield f"{left[0].upper()}{left[1:]}."
    now = time.time()
    rows = [
        (
            (duration(step.seconds_until(now)), step.worker, full_name(step)),
            (
                f"tiling keys: {describe_keys(step.tiling_keys)}" if step.tiling_keys else "",
                describe_overdue(step),
            ),
        )
        for step in journal.running
    ]
    if rows:
        yield "\n" + fitted_table(("RUNNING FOR", "WORKER", "STEP"), rows)
