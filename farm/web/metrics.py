"""The farm's state and sums for Prometheus, read afresh for each scrape."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.responses import Response

from farm.action import without_host_headers
from farm.board.messages import LostWorker, WorkerInfo
from farm.errors import FarmError
from farm.journal import UNFINISHED, BuildRecord
from farm.report.formatting import STATE_WORDS
from farm.status import FarmStatus, Roster

BUILDS_READ = 200
# By the values of its labels.
Samples = Mapping[tuple[str, ...], float]


@dataclass(eq=False)
class _Reading(Collector):
    families: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def metrics(status: FarmStatus) -> Response:
    try:
        roster, builds = status.roster(), status.builds(BUILDS_READ)
        families = [
            *_workers(roster.workers),
            *_lost(roster.lost),
            *_waiting(roster),
            *_running([build for build in builds if build.current_state == "running"]),
            *_ended([build for build in builds if build.current_state != "running"]),
            *(_totals(status.totals()) if status.is_remote else ()),
        ]
    except FarmError:
        families = []
    up = _metric("up", "1 if Redis and the store answer.", {(): bool(families)})
    return Response(generate_latest(_Reading([up, *families])), media_type=CONTENT_TYPE_LATEST)


def _metric(name: str, meaning: str, samples: Samples, *labels: str) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"farm_{name}", meaning, labels=labels)
    for values, amount in samples.items():
        family.add_metric(values, amount)
    return family


def _workers(workers: Sequence[WorkerInfo]) -> Iterator[Metric]:
    yield _metric("workers", "Connected workers.", {(): len(workers)})
    for name, meaning, amounts in (
        ("slots", "A worker's slots.", [one.slots for one in workers]),
        ("busy_slots", "A worker's slots in use.", [one.busy for one in workers]),
        ("paused", "1 if a worker takes no work.", [bool(one.trouble) for one in workers]),
        ("free_disk_bytes", "Free space in a worker's scratch folder.", [one.free_disk for one in workers]),
    ):
        samples: Samples = {(one.name,): amount for one, amount in zip(workers, amounts, strict=True)}
        yield _metric(f"worker_{name}", meaning, samples, "worker")


def _lost(lost: Sequence[LostWorker]) -> Iterator[Metric]:
    yield _metric("lost_workers", "Workers that were lost within a day, and are not back.", {(): len(lost)})
    seen: Samples = {(one.info.name,): one.last_seen for one in lost}
    yield _metric("lost_worker_last_seen_timestamp_seconds", "Its last heartbeat.", seen, "worker")


def _waiting(roster: Roster) -> Iterator[Metric]:
    yield _metric("waiting_shards", "Shards in the queues.", {(): sum(one.shards for one in roster.queues)})
    work: Counter[tuple[str, ...]] = Counter(
        {
            (soc, without_host_headers(toolkit), worker.arch): 0
            for worker in roster.workers
            for soc in worker.tagged("soc")
            for toolkit in worker.toolkits
        }
    )
    # No new worker can take a step that is meant for a certain one.
    for queue in (one for one in roster.queues if not one.needs.tagged("worker")):
        work[queue.needs.tagged("soc") or "", queue.needs.release, queue.arch] += queue.steps + queue.keys
    yield _metric(
        "waiting_work", "Steps and tiling keys that wait for a slot.", work, "soc", "toolkit", "arch"
    )


def _running(builds: Sequence[BuildRecord]) -> Iterator[Metric]:
    yield _metric("running_builds", "Builds that are running.", {(): len(builds)})
    steps: Samples = {(state,): sum(build.counts.get(state, 0) for build in builds) for state in STATE_WORDS}
    yield _metric("steps", "Kernels and jobs of the running builds.", steps, "state")


def _ended(builds: Sequence[BuildRecord]) -> Iterator[Metric]:
    last = {build.command: build for build in sorted(builds, key=lambda build: build.updated)}.values()
    for name, meaning, amounts in (
        ("success", "1 if a command's last build succeeded.", [one.state == "built" for one in last]),
        ("duration_seconds", "How long it took.", [one.seconds for one in last]),
        ("end_timestamp_seconds", "When it ended.", [one.updated for one in last]),
    ):
        samples: Samples = {(one.command,): amount for one, amount in zip(last, amounts, strict=True)}
        yield _metric(f"last_build_{name}", meaning, samples, "command")


def _totals(totals: Mapping[str, float]) -> Iterator[Metric]:
    endings = [state for state in STATE_WORDS if state not in UNFINISHED]
    for name, meaning, states in (
        ("kernels", "Kernels that have ended.", endings),
        ("jobs", "Jobs that have ended.", endings),
        ("keys", "Tiling keys of the kernels that were not cached.", ["built", "cached"]),
    ):
        samples: Samples = {(state,): totals.get(f"{name}:{state}", 0) for state in states}
        yield _metric(f"{name}_total", meaning, samples, "state")
    for name, meaning in {
        "slot_seconds": "The slot time of the kernels and jobs that have ended.",
        "waits": "How often a kernel or job has got a slot.",
        "wait_seconds": "How long they had waited for it.",
    }.items():
        yield _metric(f"{name}_total", meaning, {(): totals.get(name, 0)})
