"""Builds, workers and queues as tables for people, and as JSON for programs."""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from farm.board.messages import ISOLATED, QueueInfo, WorkerInfo, describe_needs
from farm.journal import BuildRecord, BuildState, StepState
from farm.report.formatting import STATE_WORDS
from farm.system.text import duration, printable, size

BUILD_WORDS: dict[BuildState, str] = {
    "running": "running",
    "built": "succeeded",
    "failed": "failed",
    "error": "error",
    "cancelled": "cancelled",
    "abandoned": "abandoned",
}


def moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(seconds))


def describe_counts(counts: Mapping[StepState, int]) -> str:
    return ", ".join(f"{counts[state]:,} {word}" for state, word in STATE_WORDS.items() if counts.get(state))


def worker_state(worker: WorkerInfo) -> str:
    return worker.trouble or ("busy" if worker.busy else "idle")


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Nothing is cut or wrapped, so each row stays one line for grep."""
    cells = [heading, *([" ".join(printable(cell).split()) or "-" for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def builds_table(builds: Iterable[BuildRecord]) -> str:
    rows = (
        (
            build.id,
            BUILD_WORDS[build.current_state],
            duration(build.seconds),
            build.owner,
            f"{build.command} {build.title}" + " (simulated)" * build.simulated,
            describe_counts(build.current_counts),
        )
        for build in builds
    )
    return table(("BUILD", "STATE", "TIME", "OWNER", "WHAT", "RESULTS"), rows)


def workers_table(workers: Sequence[WorkerInfo]) -> str:
    rows = (
        (
            worker.name,
            f"{worker.busy}/{worker.slots}",
            worker.arch,
            ",".join(worker.tagged("soc")),
            ",".join(worker.toolkits),
            ",".join(worker.labels),
            "yes" if ISOLATED in worker.tags else "no",
            size(worker.memory),
            size(worker.free_disk),
            worker_state(worker),
        )
        for worker in workers
    )
    heading = (
        "WORKER",
        "BUSY",
        "ARCH",
        "SOCS",
        "TOOLKITS",
        "LABELS",
        "ISOLATED",
        "MEMORY",
        "FREE DISK",
        "STATE",
    )
    notes = "".join(f"\n{worker.name}: {note}" for worker in workers for note in worker.notes)
    return table(heading, rows) + (notes and printable(f"\n{notes}"))


def toolkit_line(build: BuildRecord) -> list[str]:
    """The summary's line about toolkits, if the build has used any."""
    toolkits = build.all_toolkits
    return [f"Toolkit{'s' * (len(toolkits) > 1)}: {', '.join(toolkits)}"] if toolkits else []


def queues_table(queues: Iterable[QueueInfo]) -> str:
    rows = ((q.build, f"{q.shards:,}", q.needs.kind, describe_needs(q.needs)) for q in queues)
    return table(("BUILD", "WAITING SHARDS", "KIND", "NEEDS"), rows)


def build_json(build: BuildRecord) -> dict[str, Any]:
    fields = {"command", "title", "owner", "priority", "started", "exit_code", "simulated"}
    is_running = build.current_state == "running"
    counts = {state: build.current_counts.get(state, 0) for state in STATE_WORDS}
    return {
        "build": build.id,
        "state": build.current_state,
        **build.model_dump(include=fields),
        "seconds_left": build.seconds_left if is_running else None,
        "overdue": build.overdue if is_running else 0,
        "seconds": round(build.seconds, 2),
        "counts": {"total": sum(counts.values()), **counts},
    }


def worker_json(worker: WorkerInfo) -> dict[str, Any]:
    return worker.model_dump(exclude={"origin", "tags", "channel", "device_holders"}) | {
        "state": "quarantined"
        if worker.quarantines and not worker.paused
        else worker_state(worker).partition(":")[0],
        "paused": worker.trouble,
        "quarantined": bool(worker.quarantines),
        "isolated": ISOLATED in worker.tags,
        "socs": worker.tagged("soc"),
        "toolkit": next(iter(worker.toolkits), None),
        "toolkits": worker.toolkits,
        "labels": worker.labels,
    }


def queue_json(queue: QueueInfo) -> dict[str, Any]:
    return {"build": queue.build, "shards": queue.shards, "needs": queue.needs.model_dump()}
