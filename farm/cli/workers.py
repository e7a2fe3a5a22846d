"""`farm workers`: lists the workers, and the work that waits for them."""

import click

from farm.cli.common import options
from farm.cli.common.options import echo_json
from farm.cli.common.status import farm_status
from farm.report.tables import lost_json, lost_table, queues_table, slots_table, worker_json, workers_table


@click.command("workers")
@options.as_json
def command(as_json: bool) -> None:
    """List the connected workers, those that were lost within a day, and the queues.

    \b
    Example:
      farm workers --json
    """
    status = farm_status()
    workers, queues, lost = status.roster()
    if as_json:
        echo_json(
            {
                "workers": list(map(worker_json, workers)),
                "lost_workers": list(map(lost_json, lost)),
                "queues": [queue.model_dump() for queue in queues],
            }
        )
        return
    click.echo(workers_table(workers) if workers else f"No worker is connected. {status.why_no_workers}")
    if any(worker.holders for worker in workers):
        click.echo(f"\n{slots_table(workers)}")
    if lost:
        click.echo(f"\n{lost_table(lost)}")
    if queues:
        click.echo(f"\n{queues_table(queues)}")
