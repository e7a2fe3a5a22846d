"""`farm run`: runs the jobs of a job file."""

import json
from pathlib import Path
from typing import Any

import click

from farm.cli.common import options
from farm.cli.common.build import conclude, reports, run_build
from farm.cli.common.detach import detachable
from farm.jobs.listing import describe_jobs, jobs_json, with_placeholders
from farm.jobs.load import load_jobs
from farm.jobs.steps import run_jobs
from farm.local_fallback import services_for_build
from farm.system.text import counted, printable


@click.command("run")
@click.argument("file", type=options.PATH, metavar="JOBS.toml")
@options.words("--only", commas=",", metavar="GLOB", help="These jobs, and those that they wait for. [all]")
@click.option(
    "--output", type=options.PATH, metavar="DIR", help="Where outputs go. [job-output/JOBS, beside the file]"
)
@click.option("--dry-run", is_flag=True, help="Check the file and list its jobs. Run nothing.")
@options.keep_going
@options.no_cache
@options.scheduling
@click.option("--toolkit", metavar="ID", help="For jobs that require cann: its version or id. [this host's]")
@detachable
@reports
@options.as_json
def command(**flags: Any) -> None:
    """Run a job file's commands on the farm. Each job's outputs land in DIR/<name>/.

    \b
    Example:
      farm run golden.toml --only 'golden-*-add' --keep-going --junit golden.xml
    """
    file: Path = flags["file"]
    settings = options.settings_from(flags | {"tree": file.parent})
    output = flags["output"] or file.parent / "job-output" / file.stem
    jobs = load_jobs(file, flags["only"], leave_out=[settings.home, Path(settings.store_place)])
    if flags["dry_run"]:
        listing = (
            json.dumps({"jobs": jobs_json(jobs)}, indent=2)
            if flags["as_json"]
            else printable(f"{describe_jobs(jobs)}\n{counted(len(jobs), 'job')}. Nothing was run.")
        )
        click.echo(with_placeholders(listing))
        return
    title, no_cache = " ".join([file.name, *flags["only"]]), flags["no_cache"]
    toolkits = [job.toolkit for job in jobs if job.toolkit]
    uses_cann = any(job.waits_for_toolkit for job in jobs)
    services = services_for_build(
        settings, toolkits=toolkits, needs="the toolkit" if uses_cann else "a worker"
    )
    journal = run_build(services, "run", title, lambda b: run_jobs(b, jobs, output, no_cache=no_cache), flags)
    conclude(journal, flags)
