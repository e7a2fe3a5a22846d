"""The producer behind `farm run`: each job becomes a target, whose outputs are delivered to a folder."""

import contextlib
import functools
import os
import posixpath
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath

from farm.action import Action, File, Inputs
from farm.board.messages import CANN_LABEL, CacheUse, Needs
from farm.coordinator.build import Build
from farm.coordinator.graph import Step, Target
from farm.coordinator.local_step import LocalStep
from farm.errors import FarmError, InputError
from farm.jobs.job import Job
from farm.jobs.output import JobOutput
from farm.jobs.placement import Hosts, JobPlacement
from farm.journal import UNFINISHED, UNSUCCESSFUL, Delivery
from farm.system.files import same_files


def add_jobs(
    build: Build,
    jobs: Sequence[Job],
    output: Path,
    *,
    no_cache: bool = False,
    night_steps: Mapping[str, LocalStep] = {},
) -> list["JobTarget"]:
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
        placement = JobPlacement(toolkit, _cache_use(job, toolkit, no_cache=no_cache), hosts.places(job))
        awaited = [targets.get(name) or night_steps[name] for name in job.after]
        targets[job.name] = JobTarget(build, job, placement, snapshot_all(job.inputs), awaited, folder)
    if idle := next((job for job in jobs if job.fingerprint and not job.cache), None):
        build.warn(f"{file}: job {idle.name!r}: fingerprint has no effect without cache = true.")
    for target in targets.values():
        build.add(target)
    build.accept_input()
    return list(targets.values())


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

    def deliver(self) -> Delivery:
        self._keep_logs()
        self._keep_partial_outputs()
        return self._publish()

    def give_up(self) -> Delivery | None:
        """Earlier outputs stay, as an operator's do, unless some hosts have results to replace them."""
        states = {step.record.state for step in self.steps}
        had_turn = not states <= {*UNFINISHED, "not_run"}
        if had_turn:
            # The summary has the diagnostics even if the logs are lost.
            with contextlib.suppress(FarmError):
                self._keep_logs()
        # Publishing can take minutes, and a build that was cancelled has to end now.
        if had_turn and not self._build.over.is_set():
            self._keep_partial_outputs()
            if any(step.result for step in self.steps):
                return self._publish()
        if self._output.has_files(self.name):
            return "kept_previous"
        return "missing" if had_turn and self._job.outputs and states != {"skipped"} else None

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

    def _publish(self) -> Delivery:
        passed = [step for step in self.steps if step.result]
        delivery = self._output.publish(
            self.name, self.outputs_of(passed), list(map(self._folder_of, passed))
        )
        if delivery == "kept_previous":
            self._build.warn(f"A later run has written to {self._output.path}. What it published stays.")
        return delivery

    def _keep_partial_outputs(self) -> None:
        for step in () if self._output.has_later(self.name) else self.steps:
            files = step.outputs if step.record.state in UNSUCCESSFUL else None
            step.record.partial_outputs = str(self._output.keep_partial_outputs(step.name, files or {}) or "")

    def _keep_logs(self) -> None:
        """A step that did not succeed ends its log with the reason, so no earlier log passes for its own."""
        for step in () if self._output.has_later(self.name) else self.steps:
            record = step.record
            text = self._build.services.store.get(record.log).decode() if record.log else ""
            if step.result is None:
                reason = f"farm: {record.message or 'it did not finish'}\n"
                text += reason if text[-1:] in ("", "\n") else f"\n{reason}"
            self._output.keep_log(step.name, self.localise(text))


def _check_no_file_is_a_folder(files: Collection[str], cwd: str | None) -> None:
    """The worker could not fill such a sandbox, and would take that for a fault of its host."""
    lowest = {posixpath.dirname(path) for path in files} | {cwd or ""}
    folders = lowest | {str(parent) for folder in lowest for parent in PurePosixPath(folder).parents}
    if clashes := folders.intersection(files):
        raise InputError(f"{min(clashes)!r} would be both a file and a folder in its sandbox. Rename one.")
