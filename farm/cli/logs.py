"""`farm logs`: prints what a build's compilers and jobs printed."""

from typing import Any

import click

from farm.cli.common import options
from farm.cli.common.options import echo_json
from farm.cli.common.status import build_argument, farm_status
from farm.journal import SUCCEEDED, UNSUCCESSFUL, BuildRecord, Journal, StepRecord
from farm.report.formatting import STATE_WORDS, full_name, repro_command
from farm.report.step_logs import log_text, matching, unknown, why_no_log
from farm.system.text import printable


@click.command("logs")
@build_argument
@click.argument("op", required=False)
@options.as_json
def command(build: str, op: str | None, as_json: bool) -> None:
    """Print the logs of a build's kernels and jobs.

    OP is an operator, a kernel, a job or a glob, in any letter case. Without it, you get the logs
    of what failed, or all of them if nothing did.

    \b
    Example:
      farm logs last
      farm logs last 'MatMul*'
    """
    status = farm_status()
    journal = status.journal(status.journals.find(build))
    logs = ((step, log_text(status.store, step)) for step in _chosen(journal, op))
    if as_json:
        echo_json({"build": journal.build.id, "logs": [_log_json(*pair) for pair in logs]})
        return
    for step, text in logs:
        click.echo(printable(_section(journal.build, step, text)))
    if journal.build.error:
        click.echo(f"The build ended with: {printable(journal.build.error)}", err=True)


def _chosen(journal: Journal, op: str | None) -> list[StepRecord]:
    if op is None:
        return journal.failures or journal.work
    if not (steps := matching(journal, op)):
        raise unknown(journal, op)
    return [step for step in steps if not step.is_auxiliary or step.state in UNSUCCESSFUL] or steps


def _section(build: BuildRecord, step: StepRecord, text: str | None) -> str:
    place = f" on {step.worker}" if step.worker and step.state not in ("cached", "waiting") else ""
    lines = [f"==> {full_name(step)}: {STATE_WORDS[step.state]}{place} <=="]
    lines += (f"An earlier attempt, on {attempt.worker}: {attempt.message}" for attempt in step.attempts)
    if text is not None:
        lines.append(text.rstrip("\n"))
    elif step.diagnostics and not step.log:
        # A nightly's own command, whose whole output is in the archive.
        lines.append(step.diagnostics)
    else:
        lines += [why_no_log(step), step.diagnostics]
    # The message of a failed compile is a line of its log, with other paths.
    if step.state not in SUCCEEDED and (not text or step.beyond_diagnostics):
        lines.append(step.message)
    if step.state in UNSUCCESSFUL and step.action:
        lines.append(f"Reproduce: {repro_command(build.id, step)}")
    return "\n".join(filter(None, lines))


def _log_json(step: StepRecord, text: str | None) -> dict[str, Any]:
    return step.model_dump(include={"name", "target", "scope", "state", "worker", "message"}) | {"log": text}
