"""`farm drain`: stops a worker from taking more work."""

import click

from farm.cli.common.status import farm_status, watch_worker, worker_argument
from farm.system.text import counted


@click.command("drain")
@worker_argument
def command(worker: str) -> None:
    """Let a worker finish what it is running, and give it nothing more.

    It stays drained, even across restarts, until `farm resume`.

    \b
    Example:
      farm drain build-07
    """
    status = farm_status()
    board = status.board_of(worker)
    board.drain(worker, status.settings.owner)
    info = watch_worker(status, board, worker, lambda info: bool(info.paused))
    if info and info.paused:
        finishing = f"finishing {counted(info.busy, 'step')}" if info.busy else "idle"
        click.echo(f"{worker} is drained, and {finishing}.")
    else:
        click.echo(f"{worker} has not answered yet. It will be drained when it does.")
    if not status.is_remote:
        click.echo("warning: its build has no other worker, and fails after worker_grace.", err=True)
