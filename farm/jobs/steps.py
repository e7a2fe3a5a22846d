"""A job within a build: its steps, the action that they run, and the delivery of what they made."""

import contextlib
import posixpath
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from farm.action import Action, File, Inputs
from farm.board.messages import CacheUse, Needs
from farm.coordinator.build import Build
from farm.coordinator.steps import Step, Target
from farm.errors import FarmError, InputError
from farm.jobs.job import Job
from farm.jobs.output import JobOutput
from farm.journal import UNFINISHED, Delivery

# The embedded worker's own name gets a number when builds overlap, which must not move its results.
LOCAL_HOST = "local"


@dataclass(frozen=True)
class Terms:
    """What the build decided for a job."""

    toolkit: str
    cache: CacheUse
    # The needs of each step, by the host that it is meant for, or by None if any will do.
    places: Mapping[str | None, Needs]


class JobTarget(Target):
    def __init__(
        self,
        build: Build,
        job: Job,
        terms: Terms,
        inputs: Inputs,
        awaited: Sequence["JobTarget"],
        output: JobOutput,
    ) -> None:
        self._build, self._job, self._terms = build, job, terms
        self._inputs, self._awaited, self._output = inputs, awaited, output
        self._hosts = {self._step(host, needs): host for host, needs in terms.places.items()}
        super().__init__(job.name, job.file.name, list(self._hosts))

    @property
    def outputs(self) -> dict[str, File]:
        """What its steps have made, by path within the job's folder."""
        made = ((self._folder_of(step), step.result.outputs) for step in self.steps if step.result)
        return {str(PurePosixPath(folder, path)): files[path] for folder, files in made for path in files}

    def deliver(self) -> Delivery:
        self._keep_logs()
        return self._publish()

    def give_up(self) -> Delivery | None:
        """Earlier outputs stay, as an operator's do, unless some hosts have results to replace them."""
        states = {step.record.state for step in self.steps}
        had_turn = not states <= {*UNFINISHED, "not_run"}
        if had_turn:
            # The summary has the diagnostics even if the logs are lost.
            with contextlib.suppress(FarmError):
                self._keep_logs()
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
            cache=self._terms.cache,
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
            toolkit=self._terms.toolkit,
            fingerprint=job.fingerprint if self._terms.cache != "off" else (),
            notes={name: str(value) for name, value in notes.items() if value},
        )

    def _received(self) -> dict[str, File]:
        files: dict[str, File] = {}
        makers: dict[str, str] = {}
        for target in self._awaited:
            for path, file in target.outputs.items():
                if files.setdefault(path, file) != file:
                    raise InputError(
                        f"it waits for {makers[path]} and {target.name}, which each made a different "
                        f"{path!r}. Give their outputs different paths."
                    )
                makers[path] = target.name
        return files

    def _folder_of(self, step: Step) -> str:
        return (self._hosts[step] or step.record.worker) if self._job.on_every_host else "."

    def _publish(self) -> Delivery:
        folders = [self._folder_of(step) for step in self.steps if step.result]
        delivery = self._output.publish(self.name, self.outputs, folders)
        if delivery == "kept_previous":
            self._build.warn(f"A later run has written to {self._output.path}. What it published stays.")
        return delivery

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
