"""What the commands that run a build share: progress, reports, the summary and the exit code."""

import contextlib
import functools
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

import click

from farm.cli.common.detach import Detached
from farm.cli.common.options import PATH, Flags, echo_json, group
from farm.coordinator.build import Build, Producer
from farm.errors import Cancelled, Exit, FarmError
from farm.journal import BuildRecord, Journal, exit_code
from farm.publish.reports import clear_reports, fill_reports
from farm.report.progress import progress
from farm.report.summary import summary_json, summary_text
from farm.services import Services
from farm.system.crashes import as_farm_error
from farm.system.logging import redact
from farm.system.text import printable
from farm.system.user import owner

_REPORTS = {
    "junit": "Write JUnit XML, with a case per kernel or job.",
    "trace": "Write a Chrome trace, with a track per slot.",
    "report": "Write a report as one HTML file.",
}
_WRITTEN = "farm.reports_written"


def run_build(
    services: Services,
    command: str,
    title: str,
    producer: Producer,
    flags: Flags,
    extra_json: Mapping[str, Any] = {},
) -> Journal:
    with new_build(services, command, title, flags) as build:
        build.journal.extra_json = dict(extra_json)
        return build.run(producer, finish=functools.partial(finish_reports, flags=flags))


@contextlib.contextmanager
def new_build(services: Services, command: str, title: str, flags: Flags) -> Iterator[Build]:
    with progress() as observer:
        detached = [Detached(pipe, services.settings.home)] if (pipe := flags.get("id_pipe")) else []
        yield Build(services, command, title, [observer, *detached])


def finish_reports(journal: Journal, flags: Flags) -> None:
    """A report that cannot be written fails the build."""
    build = journal.build
    try:
        write_reports(journal, flags)
    except FarmError as error:
        build.error = f"{build.error}\n{error}".strip()
        build.exit_code = exit_code([build.exit_code or Exit.OK, error.exit_code])
        build.state = "error" if build.state == "built" else build.state


def conclude(journal: Journal, flags: Flags) -> NoReturn:
    build = journal.build
    if flags.get("as_json"):
        echo_json(summary_json(journal))
    # A wrapped command can fail with the same code.
    is_bad_input = build.exit_code == Exit.BAD_INPUT and build.state == "error"
    if not is_bad_input and (journal.steps or not build.error):
        click.echo(summary_text(journal), err=bool(flags.get("as_json")))
    if build.error:
        click.echo(f"error: {printable(build.error)}", err=True)
    sys.exit(build.exit_code)


def reports(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the report flags. A command that fails before its build starts still leaves its reports."""

    @functools.wraps(command)
    def reporting(**flags: Any) -> None:
        clear_reports(_report_paths(flags))
        try:
            command(**flags)
        except KeyboardInterrupt:
            if _WRITTEN not in click.get_current_context().meta:
                write_reports(_unstarted(Cancelled("Interrupted.")), flags)
            raise
        except Exception as cause:
            error = cause if isinstance(cause, click.ClickException) else as_farm_error(cause)
            # Otherwise CI would find the reports of an earlier run, and take them for this one's.
            if _WRITTEN not in click.get_current_context().meta:
                write_reports(_unstarted(error), flags)
            raise error from None

    options = (
        click.option(f"--{name}", type=PATH, metavar="FILE", help=why) for name, why in _REPORTS.items()
    )
    return group(*options)(reporting)


def write_reports(journal: Journal, flags: Flags) -> None:
    click.get_current_context().meta[_WRITTEN] = True
    fill_reports(_report_paths(flags), lambda name: _render(name, journal))


def _render(name: str, journal: Journal) -> str:
    if name == "report":
        from farm.report.html import report_html

        return report_html(journal, is_in_its_run=False)
    from farm.report.junit import junit_xml
    from farm.report.trace import trace_json

    return junit_xml(journal) if name == "junit" else trace_json(journal)


def _report_paths(flags: Flags) -> dict[str, Path]:
    return {name: flags[name] for name in _REPORTS if flags.get(name)}


def _unstarted(error: FarmError | click.ClickException) -> Journal:
    now, command = time.time(), click.get_current_context().command.name or "farm"
    build = BuildRecord(
        id="unstarted", command=command, title="", owner=owner(), priority="", started=now, updated=now
    )
    build.state, build.exit_code, build.error = "error", error.exit_code, redact(str(error))
    return Journal(build)
