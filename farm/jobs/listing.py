"""Lists jobs for a dry run."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from farm.action import DEVICE, SANDBOX
from farm.jobs.job import Job
from farm.system.text import counted, size


def jobs_json(jobs: Sequence[Job]) -> list[dict[str, Any]]:
    return [asdict(job) | {"file": str(job.file)} for job in jobs]


def describe_jobs(jobs: Sequence[Job]) -> str:
    return "\n".join(f"{job.name}: {shlex.join(job.command)}\n    {_details(job)}" for job in jobs)


def with_placeholders(listing: str) -> str:
    return listing.replace(SANDBOX, "{sandbox}").replace(DEVICE, "{device}")


def _details(job: Job) -> str:
    details = [
        counted(len(job.inputs), "input"),
        job.cwd and f"in {job.cwd}",
        job.after and f"{'always ' * (job.when == 'always')}after {', '.join(job.after)}",
        job.requires and f"requires {', '.join(job.requires)}",
        job.toolkit and f"toolkit {job.toolkit}",
        job.cores and counted(job.cores, "core"),
        job.devices and counted(job.devices, "device"),
        job.memory and size(job.memory),
        job.optional and "optional",
        "on every host" if job.on_every_host else job.cache and "cached",
    ]
    return "; ".join(str(detail) for detail in details if detail)
