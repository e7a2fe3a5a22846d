"""The wording that all views share."""

import shlex
import time
from collections.abc import Iterable, Set
from typing import Any

from farm.action import TilingKeyCounts
from farm.journal import BuildRecord, StepRecord, StepState, TimeSplit, Wait, WaitCause
from farm.system.text import counted, duration

STATE_WORDS: dict[StepState, str] = {
    "built": "built",
    "cached": "cached",
    "failed": "failed",
    "timed_out": "timed out",
    "error": "farm error",
    "skipped": "skipped",
    "not_run": "not run",
    "running": "running",
    "waiting": "waiting",
}
# With those for an attempt before a step's last, a step that the build's end cut short, and a tiling key.
ENDING_WORDS: dict[str, str] = {
    **dict(STATE_WORDS.items()),
    "retried": "tried again",
    "stopped": "stopped",
    "killed": "killed",
}
WAIT_WORDS: dict[WaitCause, str] = {
    "worker": "a worker",
    "quarantine": "a worker",
    "slot": "slots",
    "memory": "memory",
    "cores": "cores",
    "devices": "devices",
    "lock": "a lock",
    "upload": "uploads",
    "redis": "Redis",
}
# By the fields of `TimeSplit`.
TIME_WORDS = {
    "preparing": "preparing",
    "waiting_for_worker": "waiting for a worker",
    "waiting_for_slot": "waiting for a slot",
    "running": "running",
}
MAX_HOSTS_SHOWN = 4
# A wait is worth a line of the summary if it took so many seconds, and such a share of the build.
NOTABLE_WAIT_SECONDS, NOTABLE_WAIT_SHARE = 2, 0.1
SILENT_AFTER_SECONDS = 15


def ending_of(step: StepRecord) -> str:
    return "stopped" if step.stopped else step.state


def describe_time_left(build: BuildRecord) -> str:
    """Such as "about 5.0 s left, 1 step overdue". It is empty if nothing is known."""
    left = [] if build.seconds_left is None else [f"about {duration(build.seconds_left)} left"]
    overdue = [f"{counted(build.overdue, 'step')} overdue"] if build.overdue else []
    return ", ".join(left + overdue) if build.current_state == "running" else ""


def describe_waiting(waits: Iterable[Wait]) -> str:
    """Such as "waiting for a worker and slots"."""
    words = dict.fromkeys(WAIT_WORDS[wait.cause] for wait in waits)
    return f"waiting for {' and '.join(words)}" if words else ""


def waiting_mattered(build: BuildRecord) -> bool:
    least = max(NOTABLE_WAIT_SECONDS, NOTABLE_WAIT_SHARE * build.seconds)
    return bool(build.time_split and build.time_split.waiting >= least)


def describe_time_split(split: TimeSplit) -> str:
    """Such as "Time: 1.0 s preparing, 26.0 s waiting for a worker, 4.0 s running."."""
    seconds = split.model_dump()
    parts = [
        f"{duration(seconds[part])} {words}" for part, words in TIME_WORDS.items() if seconds[part] >= 0.05
    ]
    short = f" ({duration(split.short_of_slots)} of it short of slots)" if split.short_of_slots >= 0.1 else ""
    return f"Time: {', '.join(parts) or duration(0)}{short}."


def describe_silence(build: BuildRecord) -> str:
    """It is empty if the build has ended, or its submitter has been heard lately."""
    silent = time.time() - build.updated
    if build.state != "running" or silent < SILENT_AFTER_SECONDS:
        return ""
    text = f"Its submitter, {build.owner}, has been silent for {duration(silent)}"
    if build.current_state == "running":
        return f"{text}, so these figures are not current."
    return f"{text}. If it is only suspended, the build will go on. Otherwise, run the command again."


def describe_overdue(step: StepRecord) -> str:
    if step.overdue and step.tiling_keys:
        return "overdue: its tiling keys make no progress"
    return f"overdue: it took {duration(step.usual_seconds)} the last time" if step.overdue else ""


def describe_time(step: StepRecord, now: float) -> str:
    """Such as "59 s elapsed, 6 min 19 s of slot time". With no tiling keys, the two are one."""
    elapsed = duration(step.elapsed_seconds(now))
    if not step.slot_uses:
        return elapsed
    return f"{elapsed} elapsed, {duration(step.slot_seconds_until(now))} of slot time"


def describe_keys(keys: TilingKeyCounts | None) -> str:
    """Such as "12 compiled (8 on a, 4 on b), 3 cached, 5 left"."""
    if keys is None:
        return ""
    most_first = sorted(keys.built.items(), key=lambda pair: -pair[1])
    hosts = [f"{number:,} on {worker}" for worker, number in most_first[:MAX_HOSTS_SHOWN]]
    if rest := most_first[MAX_HOSTS_SHOWN:]:
        hosts.append(f"{sum(number for _, number in rest):,} elsewhere")
    where = f" ({', '.join(hosts)})" if hosts[1:] else "".join(f" on {worker}" for worker in keys.built)
    others = {"cached": keys.cached, "left": keys.left, "repeated": keys.repeated}
    parts = [f"{number:,} {word}" for word, number in others.items() if number]
    return ", ".join([f"{keys.done - keys.cached:,} compiled{where}", *parts])


def keys_json(keys: TilingKeyCounts | None) -> dict[str, Any] | None:
    if keys is None:
        return None
    return keys.model_dump(include={"total", "cached", "built", "repeated"}) | {"left": keys.left}


def step_json(step: StepRecord, fields: Set[str]) -> dict[str, Any]:
    return step.model_dump(include=set(fields), exclude={"attempts": {"__all__": {"slot_uses", "output"}}})


def full_name(step: StepRecord) -> str:
    """The scope is part of it, since two SOCs can have a kernel of one name."""
    return f"{step.scope}/{step.name}"


def repro_command(build: str, step: StepRecord) -> str:
    return shlex.join(["farm", "repro", build, full_name(step), f"repro-{step.number}"])


def logs_command(build: str, step: StepRecord) -> str:
    return shlex.join(["farm", "logs", build, full_name(step)])
