"""The farm's state as Prometheus gauges, read afresh for each scrape."""

from collections.abc import Sequence

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, generate_latest
from starlette.responses import Response

from farm.errors import FarmError
from farm.journal import BuildRecord
from farm.report.formatting import STATE_WORDS
from farm.status import FarmStatus, Roster

BUILDS_READ = 200


class _Gauges(CollectorRegistry):
    def gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"farm_{name}", meaning, labels, registry=self)


def metrics(status: FarmStatus) -> Response:
    gauges = _Gauges()
    up = gauges.gauge("up", "1 if Redis and the store answer.")
    try:
        roster, builds = status.roster(), status.builds(BUILDS_READ)
    except FarmError:
        up.set(0)
    else:
        up.set(1)
        _workers(gauges, roster)
        _running(gauges, [build for build in builds if build.current_state == "running"])
        _ended(gauges, [build for build in builds if build.current_state != "running"])
    return Response(generate_latest(gauges), media_type=CONTENT_TYPE_LATEST)


def _workers(gauges: _Gauges, roster: Roster) -> None:
    gauges.gauge("workers", "Connected workers.").set(len(roster.workers))
    slots = gauges.gauge("worker_slots", "A worker's slots.", "worker")
    busy = gauges.gauge("worker_busy_slots", "A worker's slots in use.", "worker")
    paused = gauges.gauge("worker_paused", "1 if a worker takes no work.", "worker")
    disk = gauges.gauge("worker_free_disk_bytes", "Free space in a worker's scratch folder.", "worker")
    for worker in roster.workers:
        slots.labels(worker.name).set(worker.slots)
        busy.labels(worker.name).set(worker.busy)
        paused.labels(worker.name).set(bool(worker.trouble))
        disk.labels(worker.name).set(worker.free_disk)
    gauges.gauge("waiting_shards", "Shards in the queues.").set(sum(queue.shards for queue in roster.queues))


def _running(gauges: _Gauges, builds: Sequence[BuildRecord]) -> None:
    gauges.gauge("running_builds", "Builds that are running.").set(len(builds))
    steps = gauges.gauge("steps", "Kernels and jobs of the running builds.", "state")
    for state in STATE_WORDS:
        steps.labels(state).set(sum(build.counts.get(state, 0) for build in builds))


def _ended(gauges: _Gauges, builds: Sequence[BuildRecord]) -> None:
    success = gauges.gauge("last_build_success", "1 if a command's last build succeeded.", "command")
    seconds = gauges.gauge("last_build_duration_seconds", "How long it took.", "command")
    end = gauges.gauge("last_build_end_timestamp_seconds", "When it ended.", "command")
    for command, build in {b.command: b for b in sorted(builds, key=lambda b: b.updated)}.items():
        success.labels(command).set(build.state == "built")
        seconds.labels(command).set(build.seconds)
        end.labels(command).set(build.updated)
