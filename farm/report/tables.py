"""Builds, workers and queues as tables for people, and as JSON for programs."""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from farm.board.messages import ISOLATED, LostWorker, QueueInfo, SlotHolder, WorkerInfo, describe_needs
from farm.journal import BuildRecord, BuildState, StepState
from farm.report.formatting import STATE_WORDS
from farm.system.text import counted, duration, fitted, printable, size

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


def describe_by_noun(by_noun: Mapping[str, Mapping[StepState, int]]) -> str:
    """Such as "12 kernels (12 built) and 3 jobs (2 built, 1 failed)"."""
    return " and ".join(
        f"{counted(sum(counts.values()), noun)} ({describe_counts(counts)})"
        for noun, counts in by_noun.items()
    )


def describe_results(build: BuildRecord) -> str:
    cancelled = build.cancelled_by and f"cancelled by {build.cancelled_by}"
    return "; ".join(filter(None, [describe_by_noun(build.counts_by_noun), cancelled]))


def counts_json(
    total: Mapping[StepState, int], by_noun: Mapping[str, Mapping[StepState, int]]
) -> dict[str, Any]:
    def every_state(counts: Mapping[StepState, int]) -> dict[str, int]:
        return {"total": sum(counts.values())} | {state: counts.get(state, 0) for state in STATE_WORDS}

    apart = {f"{noun}_counts": every_state(by_noun.get(noun, {})) for noun in ("kernel", "job")}
    return {"counts": every_state(total), **(dict.fromkeys(apart) if "step" in by_noun else apart)}


def worker_state(worker: WorkerInfo) -> str:
    return worker.trouble or ("busy" if worker.busy else "idle")


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Nothing is cut or wrapped, so each row stays one line for grep."""
    cells = [heading, *([" ".join(printable(cell).split()) or "-" for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def fitted_table(heading: Sequence[str], rows: Iterable[tuple[Sequence[str], Sequence[str]]]) -> str:
    """Each row has its cells, and texts of any length. Those get indented lines of their own."""
    cells, texts = zip(*rows, strict=True)
    first, *lines = table(heading, cells).split("\n")
    shown = [first]
    for line, own in zip(lines, texts, strict=True):
        shown += [line, *(f"    {' '.join(printable(text).split())}" for text in own if text)]
    return "\n".join(map(fitted, shown))


def builds_table(builds: Iterable[BuildRecord]) -> str:
    def row(build: BuildRecord) -> tuple[Sequence[str], Sequence[str]]:
        cells = build.id, BUILD_WORDS[build.current_state], duration(build.seconds), build.owner
        what = f"{build.command} {build.title}" + " (simulated)" * build.simulated
        results = ": ".join(filter(None, [what, describe_results(build)]))
        return cells, [results, *(wait.summary for wait in build.current_waits)]

    return fitted_table(("BUILD", "STATE", "TIME", "OWNER"), map(row, builds))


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


def describe_holder(holder: SlotHolder) -> str:
    """What its step's name does not say."""
    return "a tiling key" if holder.is_key else f"{holder.slots} slots" if holder.slots > 1 else ""


def slots_table(workers: Iterable[WorkerInfo]) -> str:
    rows = (
        (worker.name, str(one.slot), one.build, ", ".join(filter(None, [one.step, describe_holder(one)])))
        for worker in workers
        for one in worker.holders
    )
    return table(("WORKER", "SLOT", "BUILD", "STEP"), rows)


def describe_last_seen(lost: LostWorker) -> str:
    return f"{moment(lost.last_seen)}, {duration(max(0, time.time() - lost.last_seen))} ago"


def lost_table(lost: Iterable[LostWorker]) -> str:
    rows = (
        (one.info.name, str(one.info.slots), ",".join(one.info.tagged("soc")), describe_last_seen(one))
        for one in lost
    )
    return table(("LOST WORKER", "SLOTS", "SOCS", "LAST SEEN"), rows)


def toolkit_line(build: BuildRecord) -> list[str]:
    """The summary's line about toolkits, if the build has used any."""
    toolkits = build.all_toolkits
    return [f"Toolkit{'s' * (len(toolkits) > 1)}: {', '.join(toolkits)}"] if toolkits else []


def queues_table(queues: Iterable[QueueInfo]) -> str:
    rows = ((q.build, f"{q.steps:,}", f"{q.keys:,}", q.needs.kind, describe_needs(q.needs)) for q in queues)
    return table(("BUILD", "WAITING STEPS", "KEYS", "KIND", "NEEDS"), rows)


def build_json(build: BuildRecord) -> dict[str, Any]:
    fields = {"command", "title", "owner", "priority", "started", "exit_code", "simulated"}
    is_running = build.current_state == "running"
    return {
        "build": build.id,
        "state": build.current_state,
        **build.model_dump(include=fields),
        "seconds_left": build.seconds_left if is_running else None,
        "waits": [wait.model_dump(mode="json") for wait in build.current_waits],
        "time_split": build.time_split and build.time_split.model_dump(),
        "overdue": build.overdue if is_running else 0,
        "seconds": round(build.seconds, 2),
        "cancelled_by": build.cancelled_by or None,
        **counts_json(build.current_counts, build.counts_by_noun),
    }


def worker_json(worker: WorkerInfo) -> dict[str, Any]:
    state = worker.paused or ("quarantined" if worker.quarantines else worker_state(worker))
    return worker.model_dump(exclude={"origin", "tags", "channel", "is_temporary"}) | {
        "state": state.partition(":")[0],
        "running": worker.running,
        "holders": [holder._asdict() for holder in worker.holders],
        "paused": worker.paused or worker.trouble,
        "quarantined": bool(worker.quarantines),
        "isolated": ISOLATED in worker.tags,
        "socs": worker.tagged("soc"),
        "toolkit": next(iter(worker.toolkits), None),
        "toolkits": worker.toolkits,
        "labels": worker.labels,
    }


def lost_json(lost: LostWorker) -> dict[str, Any]:
    return worker_json(lost.info) | {"state": "lost", "last_seen": lost.last_seen}
