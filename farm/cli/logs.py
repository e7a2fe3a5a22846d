"""`farm logs`: prints what a build's compilers and jobs have printed."""

from functools import partial

import click

from farm.cli.common import options
from farm.cli.common.options import echo_json, say
from farm.cli.common.status import build_argument, farm_status, find_journal
from farm.journal import Journal, StepRecord
from farm.logs.follower import Follower
from farm.logs.reader import LogReader
from farm.logs.sections import named, section
from farm.report.formatting import describe_silence
from farm.report.step_logs import unknown

JSON_FIELDS = {"name", "target", "scope", "state", "worker", "message"}


@click.command("logs")
@build_argument
@click.argument("op", required=False)
@click.option("--follow", "-f", is_flag=True, help="Go on printing until those steps have ended.")
@options.as_json
def command(build: str, op: str | None, follow: bool, as_json: bool) -> None:
    """Print the logs of a build's kernels and jobs, also of those that are running.

    OP is an operator, a kernel, a job, a glob or a part of a name, in any letter case. Without it, you
    get the logs of the steps that failed, were stopped or are running, or else all logs.

    \b
    Example:
      farm logs mine
      farm logs mine 'MatMul*' --follow
    """
    if follow and as_json:
        raise click.UsageError("--follow prints text as it comes, so leave out --json.")
    status = farm_status(build)
    journal = find_journal(status, build)
    reader = LogReader(status)
    if as_json:
        texts = reader.texts(
            journal.build, _named(journal, op) if op is not None else journal.failures or journal.work
        )
        rows = [step.model_dump(include=JSON_FIELDS) | {"log": text} for step, text in texts]
        echo_json({"build": journal.build.id, "logs": rows})
        return
    if follow and journal.build.current_state == "running":
        journal = Follower(status, op, partial(click.echo, nl=False)).follow(journal)
    else:
        usual = [*journal.failures, *journal.stopped, *journal.running] or journal.work
        for step, text in reader.texts(journal.build, usual if op is None else _named(journal, op)):
            click.echo(section(journal, step, text), nl=False)
    if journal.build.error:
        say(f"The build ended with: {journal.build.error}")
    if silence := describe_silence(journal.build):
        say(silence)


def _named(journal: Journal, op: str) -> list[StepRecord]:
    if not (op and (steps := named(journal, op))):
        raise unknown(journal, op)
    return steps
