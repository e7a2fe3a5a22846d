"""Reads a job file into jobs, or refuses it before anything runs."""

import os
from collections.abc import Sequence
from pathlib import Path

from farm.errors import InputError
from farm.jobs.expand import MAX_JOBS, expand
from farm.jobs.inputs import InputFinder
from farm.jobs.job import Job
from farm.jobs.order import chosen, in_order
from farm.jobs.schema import Mistake, read_tables


def load_jobs(path: Path, only: Sequence[str] = (), *, leave_out: Sequence[Path] = ()) -> list[Job]:
    """The jobs, each after those that it waits for. No input comes from the folders in `leave_out`."""
    try:
        jobs = in_order(_expanded(path, leave_out))
    except Mistake as mistake:
        raise InputError(f"{path}: {mistake}") from None
    return chosen(jobs, only) if only else jobs


def _expanded(path: Path, leave_out: Sequence[Path]) -> list[Job]:
    file = Path(os.path.realpath(path.parent)) / path.name
    finder = InputFinder(file.parent, leave_out)
    jobs: dict[str, Job] = {}
    for table in read_tables(path):
        for job in expand(table, file, finder, MAX_JOBS - len(jobs)):
            if jobs.setdefault(job.name, job) is not job:
                varying = [f"{{{name}}}" for name in (*table.matrix, *(["file"] if table.each else []))]
                fix = f"Tell them apart with {' and '.join(varying)}." if varying else "Rename one."
                raise Mistake(table.name, "name", f"two jobs are named {job.name!r}. {fix}")
    return list(jobs.values())
