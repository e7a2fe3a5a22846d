"""What the commands that sweep a store print."""

import json

import click

from farm.cli.common.options import Flags
from farm.store.sweeping import Swept
from farm.system.text import size


def report_sweep(swept: Swept, limit: float, flags: Flags) -> None:
    if flags["as_json"]:
        click.echo(json.dumps(swept._asdict()))
        return
    click.echo(f"Freed {size(swept.freed)}.")
    if swept.remaining > limit:
        click.echo(f"{size(swept.remaining)} stays, since running builds may need it.")
