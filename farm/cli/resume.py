"""`farm resume`: lets a drained or quarantined worker take work again."""

import click

from farm.board.messages import DRAINED
from farm.cli.common.status import farm_status, watch_worker, worker_argument
from farm.system.text import printable


@click.command("resume")
@worker_argument
def command(worker: str) -> None:
    """Let a drained or quarantined worker take work again.

    \b
    Example:
      farm resume build-07
    """
    status = farm_status()
    board = status.board_of(worker)
    board.resume(worker)
    info = watch_worker(status, board, worker, lambda info: info.paused != DRAINED and not info.quarantines)
    if info is None:
        click.echo(f"{worker} has left. It will take work when it returns.")
    elif info.paused:
        click.echo(f"{worker} is resumed, but still takes no work: {printable(info.paused)}.")
    else:
        click.echo(f"{worker} takes work again.")
