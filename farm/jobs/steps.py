"""The producer behind `farm run`: each job becomes a target, whose outputs are delivered to a folder."""

import contextlib
import functools
import os
import posixpath
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from farm.action import Action, File, Inputs
from farm.board.messages import CANN_LABEL, CacheUse, Needs
from farm.coordinator.build import Build
from farm.coordinator.graph import Publishing, Step, Target
from farm.coordinator.local_step import LocalStep
from farm.errors import FarmError, InputError
from farm.jobs.job import Job
from farm.jobs.placement import Hosts, JobPlacement
from farm.journal import SUCCEEDED, UNFINISHED, UNSUCCESSFUL, Delivery
from farm.publish.job_output import JobOutput
from farm.store.reader import MissingBlob
from farm.system.files import same_files


class ReadJobs(NamedTuple):
    """The jobs of one file, with the snapshot of their inputs."""

    jobs: Sequence[Job]
    inputs: Mapping[tuple[str, ...], Inputs]
    read_at: float


def read_jobs(build: Build, jobs: Sequence[Job]) -> ReadJobs:
    """Snapshots the jobs' inputs. No wait may come between matching their patterns and this."""
    folder, read_at = jobs[0].file.parent, time.time()
    snapshot = functools.cache(lambda path: build.snapshot.add_file(folder / path))
    inputs = {
        paths: Inputs(
            files={path: snapshot(path) for path in paths},
            links=same_files({path: folder / path for path in paths}),
        )
        for paths in {id(job.inputs): job.inputs for job in jobs}.values()
    }
    return ReadJobs(jobs, inputs, read_at)


def add_jobs(
    build: Build,
    read: ReadJobs,
    output: Path,
    hosts: Hosts,
    *,
    no_cache: bool = False,
    night_steps: Mapping[str, LocalStep] = {},
    may_be_added: Callable[[Path], bool] = lambda _: False,
) -> list["JobTarget"]:
    """Returns the targets in the order of the jobs. Other commands may add some files to their folders."""
    jobs, file = read.jobs, read.jobs[0].file
    folder = JobOutput(Path(os.path.abspath(output)), file, build.services.store, read.read_at, build.say)
    folder.open([job.name for job in jobs])
    build.describe(outputs=[str(folder.path)])
    build.check_at_end(functools.partial(folder.check, may_be_added))
    build.history.load((file.name, job.name) for job in jobs)
    targets: dict[str, JobTarget] = {}
    for job in jobs:
        toolkit = hosts.toolkit_for(job)
        placement = JobPlacement(toolkit, _cache_use(job, toolkit, no_cache=no_cache), hosts.places(job))
        awaited = [targets.get(name) or night_steps[name] for name in job.after]
        targets[job.name] = JobTarget(build, job, placement, read.inputs[job.inputs], awaited, folder)
    if idle := next((job for job in jobs if job.fingerprint and not job.cache), None):
        build.warn(f"{file}: job {idle.name!r}: fingerprint has no effect without cache = true.")
    for target in targets.values():
        build.add(target)
    return list(targets.values())


def run_jobs(build: Build, jobs: Sequence[Job], output: Path, *, no_cache: bool) -> None:
    build.usage.note_tree(jobs[0].file.parent)
    add_jobs(build, read_jobs(build, jobs), output, Hosts(build, jobs), no_cache=no_cache)
    build.accept_input()


def _cache_use(job: Job, toolkit: str, *, no_cache: bool) -> CacheUse:
    # A worker with a toolkit may yet turn up, but the key would not say which.
    if not job.cache or job.on_every_host or (CANN_LABEL in job.requires and not toolkit):
        return "off"
    return "refresh" if no_cache else "use"


class JobTarget(Target):
    def __init__(
        self,
        build: Build,
        job: Job,
        placement: JobPlacement,
        inputs: Inputs,
        awaited: Sequence["JobTarget | LocalStep"],
        output: JobOutput,
    ) -> None:
        self._build, self._job, self._placement = build, job, placement
        self._inputs, self._awaited, self._output = inputs, awaited, output
        self._hosts = {self._step(host, needs): host for host, needs in placement.places.items()}
        super().__init__(job.name, job.file.name, list(self._hosts))

    def outputs_of(self, steps: Iterable[Step]) -> dict[str, File]:
        """What these of its steps have made, by path within the job's folder."""
        made = ((self._folder_of(step), step.outputs) for step in steps if step.outputs)
        return {str(PurePosixPath(folder, path)): files[path] for folder, files in made for path in files}

    def deliver(self) -> Publishing:
        keep_logs, publish = self._keeping_logs(), self._publishing()

        def deliver() -> Delivery | None:
            keep_logs()
            return publish()

        return deliver

    def give_up(self) -> Publishing:
        """Earlier outputs stay, as an operator's do, unless some hosts have results to replace them."""
        states = {step.record.state for step in self.steps}
        had_turn = not states <= {*UNFINISHED, "not_run"}
        # If it passed but the build ended first, the old log belongs to the outputs that stay.
        keep_logs = self._keeping_logs() if had_turn and not states <= set(SUCCEEDED) else None
        # Publishing can take minutes, and a build that was cancelled has to end now.
        has_results = any(step.result for step in self.steps) and not self._build.over.is_set()
        publish = self._publishing() if has_results else None

        def give_up() -> Delivery | None:
            if keep_logs:
                # After the end, the store may be what has failed. The summary has the diagnostics anyway.
                with contextlib.suppress(*([FarmError] if self._build.over.is_set() else [])):
                    keep_logs()
            if publish:
                return publish()
            if self._output.has_files(self.name):
                return "kept_previous"
            return "missing" if had_turn and self._job.outputs and states != {"skipped"} else None

        return give_up

    def _step(self, host: str | None, needs: Needs) -> Step:
        job = self._job
        return Step(
            name=f"{job.name}@{host}" if host else job.name,
            needs=needs,
            action=self._action,
            timeout=job.timeout or self._build.settings.timeout,
            after=[step for target in self._awaited for step in target.steps],
            cache=self._placement.cache,
            optional=job.optional,
        )

    def _action(self) -> Action:
        job = self._job
        received = self._received()
        links = {path: first for path, first in self._inputs.links.items() if path not in received}
        inputs = Inputs(files=self._inputs.files | received, links=links)
        _check_no_file_is_a_folder(inputs.files, job.cwd)
        notes = {"requires": ",".join(job.requires), "cores": job.cores, "devices": job.devices}
        return Action(
            kind="job",
            name=job.name,
            args=job.command,
            inputs=self._build.snapshot.add(inputs.encode()),
            env=({"OMP_NUM_THREADS": str(job.cores)} if job.cores else {}) | job.env,
            cwd=job.cwd,
            outputs=job.outputs,
            toolkit=self._placement.toolkit,
            fingerprint=job.fingerprint if self._placement.cache != "off" else (),
            notes={name: str(value) for name, value in notes.items() if value},
        )

    def _received(self) -> dict[str, File]:
        files: dict[str, File] = {}
        makers: dict[str, str] = {}
        for target in self._awaited:
            for path, file in self._from(target).items():
                if files.setdefault(path, file) != file:
                    raise InputError(
                        f"it waits for {makers[path]} and {target.name}, which each made a different "
                        f"{path!r}. Give their outputs different paths, or set `collect`."
                    )
                makers[path] = target.name
        return files

    def _from(self, target: "JobTarget | LocalStep") -> Mapping[str, File]:
        if isinstance(target, LocalStep):
            return target.step.outputs or {}
        files = target.outputs_of(
            step for step in target.steps if step.record.state not in ("not_run", "skipped")
        )
        if self._job.collect is None:
            return files
        return {
            str(PurePosixPath(self._job.collect, target.name, path)): file for path, file in files.items()
        }

    def _folder_of(self, step: Step) -> str:
        return (self._hosts[step] or step.record.worker) if self._job.on_every_host else "."

    def _publishing(self) -> Publishing:
        passed = [step for step in self.steps if step.result]
        actions = {step.name: step.result.action for step in passed if step.result}
        files, folders = self.outputs_of(passed), list(map(self._folder_of, passed))
        return functools.partial(
            self._output.publish, self.name, files, folders, self._placement.toolkit, actions
        )

    def _keeping_logs(self) -> Publishing:
        """A step that did not succeed ends its log with the reason, so no earlier log passes for its own."""
        logs = []
        for step in self.steps:
            record, is_over = step.record, self._build.over.is_set()
            made = step.outputs or {} if record.state in UNSUCCESSFUL and not is_over else {}
            record.partial_outputs = str(self._output.place_of_partial_outputs(step.name)) if made else ""
            reason = "" if step.result else f"farm: {record.message or 'it did not finish'}\n"
            logs.append((step.name, record.log, reason, made))

        def keep_logs() -> None:
            for name, log, reason, made in logs:
                text = ""
                # The log of a step that failed cannot be made again.
                with contextlib.suppress(*([MissingBlob] if reason else [])):
                    text = self._build.services.store.get(log).decode() if log else ""
                text += reason if text[-1:] in ("", "\n") or not reason else f"\n{reason}"
                try:
                    self._output.keep_log(self.name, name, self.localise(text), made)
                except InputError as error:
                    # A user's file among an earlier failure's outputs must not hide this failure.
                    self._output.keep_log(self.name, name, self.localise(text), {})
                    self._build.warn(f"What {name} made when it failed is not kept. {error}")

        return keep_logs


def _check_no_file_is_a_folder(files: Collection[str], cwd: str | None) -> None:
    """The worker could not fill such a sandbox, and would take that for a fault of its host."""
    lowest = {posixpath.dirname(path) for path in files} | {cwd or ""}
    folders = lowest | {str(parent) for folder in lowest for parent in PurePosixPath(folder).parents}
    if clashes := folders.intersection(files):
        raise InputError(f"{min(clashes)!r} would be both a file and a folder in its sandbox. Rename one.")
