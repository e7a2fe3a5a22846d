"""A build in Chrome's trace format: a process for each host, and a track for each slot."""

import json
from typing import Any

from farm.journal import Journal
from farm.report.formatting import keys_json
from farm.report.timeline import Span, Timeline
from farm.system.text import printable


def trace_json(journal: Journal) -> str:
    build = journal.build
    events: list[dict[str, Any]] = []
    for process, (host, slots) in enumerate(Timeline(journal).tracks.items(), 1):
        events.append({"ph": "M", "name": "process_name", "pid": process, "args": {"name": host}})
        for thread, (slot, spans) in enumerate(slots.items(), 1):
            place = {"pid": process, "tid": thread}
            events.append({"ph": "M", "name": "thread_name", **place, "args": {"name": f"slot {slot}"}})
            events += (_event(span) | place for span in spans)
    about = {"build": build.id, "title": printable(build.title), "simulated": build.simulated}
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms", "otherData": {"version": 1, **about}})


def _event(span: Span) -> dict[str, Any]:
    step, start, end = span.step, round(span.start * 1e6), round(span.end * 1e6)
    details = step.model_dump(include={"target", "scope", "state", "reason", "seconds", "memory"})
    if step.tiling_keys:
        details["tiling_keys"] = keys_json(step.tiling_keys)
    if span.attempt:
        details |= {"state": "retried"} | span.attempt.model_dump(include={"fault", "message", "seconds"})
    elif step.stopped:
        details["stopped"] = True
    use = span.use
    if use.key:
        details |= {"tiling_key": use.key, "state": span.ending}
    kind, keys = ("tiling_keys", {"keys": use.keys}) if use.keys else (step.kind, {})
    return {
        "ph": "X",
        "name": step.name,
        "cat": "attempt" if span.attempt and not use.key else kind,
        "ts": start,
        "dur": end - start,
        "args": details | keys,
    }
