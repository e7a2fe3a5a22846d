"""How a command prints its answer to --json, and its remarks."""

import json

import click

from farm.report.formatting import printable


def echo_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def say(text: str) -> None:
    click.echo(printable(text), err=True)
