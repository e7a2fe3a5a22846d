"""`farm run`: runs the jobs of a job file."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from farm.action import DEVICE, SANDBOX
from farm.cli.common import options
from farm.cli.common.build import conclude, reports, run_build
from farm.jobs.job import Job
from farm.jobs.load import load_jobs
from farm.jobs.steps import add_jobs
from farm.services import Services
from farm.system.text import counted, printable, size


@click.command("run")
@click.argument("file", type=options.PATH, metavar="JOBS.toml")
@options.words("--only", metavar="GLOB", help="These jobs, and those that they wait for. [all]")
@click.option(
    "--output", type=options.PATH, metavar="DIR", help="Where outputs go. [job-output/JOBS, beside the file]"
)
@click.option("--dry-run", is_flag=True, help="Check the file and list its jobs. Run nothing.")
@options.keep_going
@options.no_cache
@options.scheduling
@click.option("--toolkit", metavar="ID", help="For jobs that require cann: its version or id. [this host's]")
@reports
@options.as_json
def command(**flags: Any) -> None:
    """Run a job file's commands on the farm. Each job's outputs land in DIR/<name>/.

    \b
    Example:
      farm run golden.toml --only 'golden-*-add' --keep-going --junit golden.xml
    """
    file: Path = flags["file"].expanduser()
    settings = options.settings_from(flags | {"tree": file.parent})
    output = (flags["output"] or file.parent / "job-output" / file.stem).expanduser()
    jobs = load_jobs(file, flags["only"], leave_out=[output, settings.home, Path(settings.store_place)])
    if flags["dry_run"]:
        listing = _as_json(jobs) if flags["as_json"] else printable(_as_text(jobs))
        click.echo(listing.replace(SANDBOX, "{sandbox}").replace(DEVICE, "{device}"))
        return
    title, no_cache = " ".join([file.name, *flags["only"]]), flags["no_cache"]
    journal = run_build(
        Services(settings), "run", title, lambda b: add_jobs(b, jobs, output, no_cache=no_cache)
    )
    conclude(journal, flags)


def _as_json(jobs: Sequence[Job]) -> str:
    return json.dumps({"jobs": [asdict(job) | {"file": str(job.file)} for job in jobs]}, indent=2)


def _as_text(jobs: Sequence[Job]) -> str:
    entries = (f"{job.name}: {shlex.join(job.command)}\n    {_details(job)}" for job in jobs)
    return "\n".join([*entries, f"{counted(len(jobs), 'job')}. Nothing was run."])


def _details(job: Job) -> str:
    details = [
        counted(len(job.inputs), "input"),
        job.cwd and f"in {job.cwd}",
        job.after and f"after {', '.join(job.after)}",
        job.requires and f"requires {', '.join(job.requires)}",
        job.cores and counted(job.cores, "core"),
        job.devices and counted(job.devices, "device"),
        job.memory and size(job.memory),
        job.optional and "optional",
        "on every host" if job.on_every_host else job.cache and "cached",
    ]
    return "; ".join(str(detail) for detail in details if detail)
