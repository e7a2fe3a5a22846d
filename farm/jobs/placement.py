"""Where jobs may run: the toolkit that they get, and the workers that `every-host` means."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from farm.action import without_host_headers
from farm.board.messages import (
    CANN_LABEL,
    ISOLATED,
    PROTOCOL,
    CacheUse,
    Needs,
    WorkerInfo,
    describe_needs,
    release_tag,
)
from farm.coordinator.build import Build
from farm.errors import FarmError, InputError
from farm.jobs.job import Job
from farm.kernels.toolkit_choice import choose_toolkit
from farm.services import Services
from farm.system.text import counted

NO_TOOLKIT = (
    "Some jobs require cann, but asc_opc is not on PATH. Source the CANN toolkit's set_env.sh, or name it "
    "with FARM_TOOLKIT_ENV."
)
# The embedded worker's own name gets a number when builds overlap, which must not move its results.
LOCAL_HOST = "local"


class Hosts:
    def __init__(self, build: Build, jobs: Sequence[Job], chosen: Mapping[str | None, str] = {}) -> None:
        """`chosen` has the toolkits that the build has chosen already, by the names that they were given."""
        self._build = build
        self._toolkits = dict(chosen)
        wait = build.settings.wait and any(job.waits_for_toolkit for job in jobs)
        # The build's own board belongs to its thread. This one is used only on a remote farm.
        settings = build.settings.model_copy(update={"wait": wait})
        self._services = Services(settings, simulate=build.services.simulate)

    def toolkit_for(self, job: Job) -> str:
        if CANN_LABEL in job.requires and job.toolkit not in self._toolkits:
            self._toolkits[job.toolkit] = self._choose(job.toolkit)
        return self._toolkits[job.toolkit] if CANN_LABEL in job.requires else ""

    def places(self, job: Job) -> dict[str | None, Needs]:
        # No worker has the tag of a name that was not found, so the job fails or is skipped.
        toolkit = self.toolkit_for(job) or job.toolkit
        tags = (*job.requires, *([release_tag(toolkit)] if toolkit else []))
        tags += (ISOLATED,) if self._build.settings.isolation == "required" else ()
        needs = Needs(
            kind="job",
            tags=tags,
            cores=job.cores,
            devices=job.devices,
            memory=job.memory,
            always=job.when == "always",
        )
        if not job.on_every_host:
            return {None: needs}
        if not self._services.is_remote:
            return {LOCAL_HOST: needs}
        places: dict[str | None, Needs] = {
            worker.name: needs.model_copy(update={"tags": (*tags, f"worker:{worker.name}")})
            for worker in self._workers
            if self._matches(worker, job, needs)
        }
        # With no such worker, the build fails or skips this one step as it would any other.
        return places or {None: needs}

    def _matches(self, worker: WorkerInfo, job: Job, needs: Needs) -> bool:
        """A paused worker counts, so that its missing result shows."""
        if needs.met_by(worker.model_copy(update={"paused": ""})):
            return True
        lacking = sorted(set(job.requires) - set(worker.tags))
        if worker.protocol != PROTOCOL:
            self._build.warn(f"{job.name} leaves out {worker.name}, which {worker.paused}.")
        elif job.requires and not lacking:
            self._build.warn(f"{job.name} leaves out {worker.name}: it needs {describe_needs(needs)}.")
        elif worker.devices and lacking and set(lacking) <= worker.failed_probes.keys():
            self._build.warn(
                f"{job.name} leaves out {worker.name}, which has {counted(worker.devices, 'device')}. Its "
                f"probe for {lacking[0]} fails: {worker.failed_probes[lacking[0]]}. Run `farm doctor` there."
            )
        return False

    @cached_property
    def _workers(self) -> list[WorkerInfo]:
        return self._services.board.workers()

    def _choose(self, wanted: str | None) -> str:
        """Empty if there is none. Then only the jobs that require it fail, for want of a worker."""
        try:
            choice = choose_toolkit(self._services, [], self._build.say_and_accept_input, wanted)
        except InputError:
            raise
        except FarmError:
            if not self._services.is_remote:
                self._build.warn(NO_TOOLKIT)
            return ""
        toolkit = without_host_headers(choice.id)
        self._build.describe(toolkits=[toolkit])
        return toolkit


@dataclass(frozen=True)
class JobPlacement:
    """What the build decided for a job."""

    toolkit: str
    cache: CacheUse
    # The needs of each step, by the host that it is meant for, or by None if any will do.
    places: Mapping[str | None, Needs]
