"""How a command prints its answer to --json."""

import json

import click


def echo_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))
