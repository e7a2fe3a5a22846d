"""`farm nightly`: builds a matrix of trees and SOCs, and archives the run."""

import json
import signal
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from farm.cli.common import options
from farm.cli.common.build import conclude, finish_reports, new_build, reports
from farm.cli.common.detach import detachable
from farm.cli.common.options import say
from farm.errors import Cancelled, Exit, InputError
from farm.journal import Journal
from farm.kernels.steps import CompileOptions
from farm.local_fallback import services_for_build
from farm.nightly.config import Nightly, load_nightly
from farm.settings import Settings
from farm.system.crashes import as_farm_error
from farm.system.own_process import keep_memory_private
from farm.system.text import printable

if TYPE_CHECKING:
    from farm.nightly.work import NightWork


@click.command("nightly")
@click.argument("file", type=options.PATH)
@options.words(
    "--only",
    commas=",",
    metavar="GLOB",
    help="These trees, TREE:SOC cells or jobs, and what they wait for. Does not move `latest`. [all]",
)
@click.option("--dry-run", is_flag=True, help="Check the file and list the work. Run nothing.")
@options.allow_stale
@options.no_cache
@options.scheduling
@options.toolkit
@detachable
@reports
@options.as_json
def command(**flags: Any) -> None:
    """Build, test, package and archive the trees in FILE, and say what changed.

    It goes on past failures, and its priority is nightly unless --priority is given.

    \b
    Example:
      farm nightly configs/nightly.toml --junit results.xml
    """
    from farm.nightly.alert import Alert

    nightly = load_nightly(flags["file"])
    if flags["dry_run"]:
        _list(*_load(nightly, flags), as_json=flags["as_json"])
        return
    # Under the systemd unit it runs as the same user as the jobs, and knows the password.
    keep_memory_private()
    # Whoever runs a part is watching it.
    alert = Alert(
        nightly.model_copy(update={"on_failure": None}) if flags["only"] else nightly, flags["file"], say
    )
    is_red = was_terminated = False

    def terminate(number: int, _frame: object) -> None:
        # Unlike Ctrl-C and `farm cancel`, this comes from a time limit or a shutdown that nobody sees.
        nonlocal was_terminated
        was_terminated = True
        raise KeyboardInterrupt(f"Stopped by {signal.Signals(number).name}, as at a time limit.")

    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, terminate)

    def finish(journal: Journal) -> None:
        # A report that cannot be written fails the command, but not the night that is in the archive.
        nonlocal is_red
        code = journal.build.exit_code
        is_red = was_terminated if code == Exit.INTERRUPTED else code != Exit.OK
        finish_reports(journal, flags)

    try:
        journal = _run(nightly, flags, finish)
    except KeyboardInterrupt as cause:
        if was_terminated:
            alert.of_error(Cancelled(str(cause)))
        raise
    except Exception as cause:
        alert.of_error(error := as_farm_error(cause))
        raise error from None
    if is_red:
        alert.of_run(Path(journal.build.run))
    conclude(journal, flags)


def _load(nightly: Nightly, flags: options.Flags) -> tuple[Settings, "NightWork"]:
    from farm.nightly.work import load_work

    own = {"tree": flags["file"].parent, "priority": flags["priority"] or "nightly", "keep_going": True}
    settings = options.settings_from(flags | own)
    written = [Path(nightly.archive), settings.home, Path(settings.store_place)]
    work = load_work(nightly, flags["only"], written, is_dry_run=flags["dry_run"])
    if flags["simulate"] and (wrapped := [tree.label for tree in work.trees if tree.command]):
        raise InputError(
            f"{flags['file']}: --simulate cannot run the command of {wrapped[0]}, which would keep and "
            "package simulated kernels. Name the other trees with --only."
        )
    return settings, work


def _list(settings: Settings, work: "NightWork", *, as_json: bool) -> None:
    from farm.jobs.listing import with_placeholders
    from farm.nightly.selection import warnings_before_preparing

    if absent := [tree.path for tree in work.trees if not tree.folder.is_dir()]:
        raise InputError(f"{absent[0]} is not a folder. Correct the tree's path in the nightly file.")
    warnings = [warning for jobs in work.jobs.values() for warning in work.stale_input_warnings(jobs)]
    for tree in work.trees:
        warnings += warnings_before_preparing(tree, settings.profile, is_partial=bool(work.only))
    for warning in warnings:
        say(f"warning: {warning}")
    listing = work.as_json() | {"warnings": warnings}
    click.echo(with_placeholders(json.dumps(listing, indent=2) if as_json else printable(work.as_text())))


def _run(nightly: Nightly, flags: options.Flags, finish: Callable[[Journal], None]) -> Journal:
    from farm.nightly.nightly import NightlyRun
    from farm.publish.archive import Archive

    settings, work = _load(nightly, flags)
    socs = sorted({soc for tree in work.trees for soc in tree.socs})
    services = services_for_build(
        settings,
        socs,
        simulate=flags["simulate"],
        toolkits=work.toolkits,
        needs="each SOC" if socs else "a worker",
    )
    compiling = CompileOptions(
        cache="refresh" if flags["no_cache"] else "use", allow_stale=flags["allow_stale"]
    )
    # A trial must not become the `latest` that people install from, nor push real runs out.
    folder = Path(nightly.archive, "simulated" if flags["simulate"] else "")
    archive = Archive(folder, flags["file"], [tree.label for tree in nightly.tree])
    with archive.held(say):
        # This comes first, since it may make the room that all else needs.
        run = archive.begin_run(nightly.keep)
        with new_build(services, "nightly", " ".join([flags["file"].name, *flags["only"]]), flags) as build:
            night = NightlyRun(nightly, work, archive, run, build, compiling)
            return night.run(finish)
