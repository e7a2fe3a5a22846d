"""`farm stats`: who has used the farm, what it has saved, and what is growing."""

import click

from farm.cli.common import options
from farm.cli.common.options import echo_json
from farm.cli.common.status import farm_status
from farm.report.stats import stats_json, stats_text
from farm.stats.findings import findings_of
from farm.stats.period import USUAL_DAYS, period_of
from farm.system.text import fitted


@click.command("stats")
@click.option("--days", metavar="N", help=f"How many days to cover. [{USUAL_DAYS}]")
@click.option("--from", "first", metavar="DATE", help="The first day, as in 2027-01-31.")
@click.option("--to", "last", metavar="DATE", help="The last day. [today, in UTC]")
@click.option("--limit", type=click.IntRange(1), default=10, metavar="N", help="The rows of each table. [10]")
@click.option("--simulate", is_flag=True, help="Count the simulated builds, and not the real ones.")
@options.local
@options.as_json
def command(
    days: str | None,
    first: str | None,
    last: str | None,
    limit: int,
    simulate: bool,
    local: bool | None,
    as_json: bool,
) -> None:
    """Show who has used the farm, what the cache has saved, what has grown, and when builds wait.

    \b
    Example:
      farm stats --days 7
      farm stats --from 2027-01-01 --to 2027-03-31 --json
    """
    period, status = period_of(first, last, days), farm_status(local=local)
    findings = findings_of(status.stored_usage(simulated=simulate), period)
    if as_json:
        echo_json(stats_json(findings))
    elif findings.total.builds:
        click.echo(stats_text(findings, limit))
    else:
        has_simulated = not simulate and status.stored_usage(simulated=True).has_any()
        kind, hint = "simulated " * simulate, " For simulated builds, pass --simulate." * has_simulated
        click.echo(
            fitted(
                f"{status.journals.address} has no {kind}build from {period.first} to {period.last}.{hint}"
            )
        )
