"""Reads a job file into jobs in the order of their `after`, or refuses it before anything runs."""

import fnmatch
import glob
import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from farm.errors import InputError, suggestion
from farm.jobs.expand import MAX_JOBS, expand
from farm.jobs.inputs import InputFinder, UnmatchedPattern
from farm.jobs.job import Job
from farm.jobs.schema import JobFileError, read_tables

MAX_WAITS = 100_000
NIGHT_VERBS = ("kernels ", "package ")


class NoMatch(InputError):
    """A pattern of a job file matches no file, which a later command may yet make."""


def load_jobs(
    path: Path, only: Sequence[str] = (), *, leave_out: Sequence[Path] = (), night_steps: Collection[str] = ()
) -> list[Job]:
    """The jobs, each after those that it waits for, which may be `night_steps` too.

    No input comes from the folders in `leave_out`.
    """
    try:
        jobs = in_order(_expanded(path, leave_out), night_steps)
    except JobFileError as error:
        raise (NoMatch if isinstance(error.__context__, UnmatchedPattern) else InputError)(
            f"{path}: {error}"
        ) from None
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
                raise JobFileError(table.name, "name", f"two jobs are named {job.name!r}. {fix}")
    return list(jobs.values())


def in_order(jobs: Sequence[Job], night_steps: Collection[str] = ()) -> list[Job]:
    """Each job comes after those that it waits for, and its `after` holds their names."""
    names = dict.fromkeys(job.name for job in jobs)
    resolved, waits = {}, 0
    for job in jobs:
        resolved[job.name] = replace(job, after=_awaited(job, names, night_steps))
        waits += len(resolved[job.name].after)
        if waits > MAX_WAITS:
            cause = f"the file's jobs wait for others more than {MAX_WAITS:,} times, the limit. Narrow it."
            raise JobFileError(job.name, "after", cause)
    try:
        order = TopologicalSorter({name: job.after for name, job in resolved.items()}).static_order()
        return [resolved[name] for name in order if name in resolved]
    except CycleError as error:
        cycle = error.args[1][::-1]
        raise JobFileError(
            cycle[0], "after", f"a cycle: {' waits for '.join(cycle)}. Remove one link."
        ) from None


def chosen(jobs: Sequence[Job], only: Sequence[str]) -> list[Job]:
    """Of jobs in order, those that match, and all that they wait for."""
    names = dict.fromkeys(job.name for job in jobs)
    for pattern in only:
        if not matching(pattern, names):
            fix = suggestion(pattern, names) or " List them with --dry-run."
            raise InputError(f"{jobs[0].file} has no job that matches {pattern!r}.{fix}")
    return with_awaited(jobs, {name for pattern in only for name in matching(pattern, names)})


def with_awaited(jobs: Sequence[Job], names: Collection[str]) -> list[Job]:
    wanted = set(names)
    for job in reversed(jobs):
        if job.name in wanted:
            wanted.update(job.after)
    return [job for job in jobs if job.name in wanted]


def _awaited(job: Job, names: Collection[str], night_steps: Collection[str]) -> tuple[str, ...]:
    awaited = []
    for pattern in job.after:
        # A glob means the others. A job that names itself outright is reported as a cycle.
        found = [name for name in matching(pattern, names) if name != job.name or name == pattern]
        if not found and pattern.startswith(NIGHT_VERBS) and not (found := matching(pattern, night_steps)):
            fix = f"It has {', '.join(night_steps)}." if night_steps else "Only `farm nightly` has those."
            raise JobFileError(job.name, "after", f"{pattern!r} matches no step of the night. {fix}")
        if not found:
            fix = suggestion(pattern, set(names) - {job.name}) or " Name a job of this file."
            raise JobFileError(job.name, "after", f"{pattern!r} matches no other job.{fix}")
        awaited += found
    return tuple(dict.fromkeys(awaited))


def matching(pattern: str, names: Collection[str]) -> list[str]:
    if pattern in names:
        return [pattern]
    return fnmatch.filter(names, pattern) if glob.has_magic(pattern) else []
