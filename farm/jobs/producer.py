"""The producer behind `farm run`: each job becomes a target of the build."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path

from farm.action import File, Inputs
from farm.board.messages import CacheUse
from farm.coordinator.build import Build
from farm.jobs.job import CANN_LABEL, Job
from farm.jobs.output import JobOutput
from farm.jobs.placement import Hosts
from farm.jobs.steps import JobTarget, Terms
from farm.system.files import same_files


def add_jobs(build: Build, jobs: Sequence[Job], output: Path, *, no_cache: bool = False) -> None:
    """`jobs` come from one `load_jobs`. None starts until the inputs of all are snapshotted."""
    file = jobs[0].file
    folder = JobOutput(Path(os.path.abspath(output)), file, build.services.store)
    folder.open([job.name for job in jobs])
    if str(folder.path) not in build.record.outputs:
        build.record.outputs.append(str(folder.path))
    build.history.load((file.name, job.name) for job in jobs)

    @functools.cache
    def snapshot(path: str) -> File:
        return build.snapshot.add_file(file.parent / path)

    @functools.cache
    def snapshot_all(paths: tuple[str, ...]) -> Inputs:
        files = {path: snapshot(path) for path in paths}
        return Inputs(files=files, links=same_files({path: file.parent / path for path in paths}))

    hosts = Hosts(build, jobs)
    targets: dict[str, JobTarget] = {}
    for job in jobs:
        toolkit = hosts.toolkit_for(job)
        terms = Terms(toolkit, _cache_use(job, toolkit, no_cache=no_cache), hosts.places(job))
        awaited = [targets[name] for name in job.after]
        targets[job.name] = JobTarget(build, job, terms, snapshot_all(job.inputs), awaited, folder)
    if idle := next((job for job in jobs if job.fingerprint and not job.cache), None):
        build.warn(f"{file}: job {idle.name!r}: fingerprint has no effect without cache = true.")
    for target in targets.values():
        build.add(target)


def _cache_use(job: Job, toolkit: str, *, no_cache: bool) -> CacheUse:
    # A worker with a toolkit may yet turn up, but the key would not say which.
    if not job.cache or job.on_every_host or (CANN_LABEL in job.requires and not toolkit):
        return "off"
    return "refresh" if no_cache else "use"
