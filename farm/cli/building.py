"""What the commands that run a build share: progress, the summary and the exit code."""

import json
import sys
from typing import NoReturn

import click

from farm.cli.options import Flags
from farm.coordinator.build import Build, Producer
from farm.errors import Exit
from farm.record import Journal
from farm.report.progress import progress
from farm.report.summary import summary_json, summary_text
from farm.report.words import printable
from farm.services import Services


def run_build(services: Services, command: str, title: str, producer: Producer) -> Journal:
    with progress() as observer:
        return Build(services, command, title, [observer]).run(producer)


def conclude(journal: Journal, flags: Flags) -> NoReturn:
    build = journal.build
    if flags.get("as_json"):
        click.echo(json.dumps(summary_json(journal), indent=2))
    if build.exit_code != Exit.BAD_INPUT and (journal.steps or not build.error):
        click.echo(summary_text(journal), err=bool(flags.get("as_json")))
    if build.error:
        click.echo(f"error: {printable(build.error)}", err=True)
    sys.exit(build.exit_code)
