"""`farm nightly`: builds a matrix of trees and SOCs, and archives the run."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from farm.cli.common import options
from farm.cli.common.build import conclude, reports, run_build
from farm.cli.common.options import say
from farm.errors import Exit
from farm.kernels.steps import CompileOptions
from farm.nightly.config import Nightly, load_nightly
from farm.services import Services
from farm.system.crashes import as_farm_error

if TYPE_CHECKING:
    from farm.nightly.summary import NightlySummary


@click.command("nightly")
@click.argument("file", type=options.PATH)
@options.allow_stale
@options.no_cache
@options.scheduling
@options.toolkit
@reports
@options.as_json
def command(**flags: Any) -> None:
    """Build, package and archive the trees in FILE, and say what changed.

    It goes on past failures, and its priority is nightly unless --priority is given.

    \b
    Example:
      farm nightly configs/nightly.toml --junit results.xml
    """
    from farm.nightly.hooks import Alert

    nightly = load_nightly(flags["file"])
    alert = Alert(nightly, flags["file"], say)
    try:
        summary = _run(nightly, flags)
    except Exception as cause:
        alert.of_error(error := as_farm_error(cause))
        raise error from None
    if summary.journal.build.exit_code not in (Exit.OK, Exit.INTERRUPTED):
        alert.of_run(summary.folder)
    click.echo(summary.changes_text, err=flags["as_json"])
    conclude(summary.journal, flags, summary.changes.notes(), summary.extra_json)


def _run(nightly: Nightly, flags: options.Flags) -> "NightlySummary":
    from farm.jobs.load import load_jobs
    from farm.nightly.archive import Archive
    from farm.nightly.nightly import NightlyRun

    own = {"tree": flags["file"].parent, "priority": flags["priority"] or "nightly", "keep_going": True}
    socs = sorted({soc for tree in nightly.tree for soc in tree.socs})
    settings = options.settings_from(flags | own)
    written = [Path(nightly.archive), settings.home, Path(settings.store_place)]
    jobs = {path: load_jobs(path, leave_out=written) for path in map(Path, nightly.jobs)}
    services = Services(settings, socs, simulate=flags["simulate"])
    compiling = CompileOptions(
        cache="refresh" if flags["no_cache"] else "use", allow_stale=flags["allow_stale"]
    )
    # A trial must not become the `latest` that people install from, nor push real runs out.
    archive = Archive(Path(nightly.archive, "simulated" if flags["simulate"] else ""))
    with archive.held(lambda other: say(f"Waiting for {other}, which is using {archive.folder}.")):
        build = partial(run_build, services, "nightly", flags["file"].name)
        return NightlyRun(nightly, archive, services, say).run(jobs, compiling, build)
