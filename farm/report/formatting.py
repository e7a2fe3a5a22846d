"""The wording that all views share."""

import shlex
from typing import Any

from farm.action import KeyCounts
from farm.journal import StepRecord, StepState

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
MAX_HOSTS_SHOWN = 4


def describe_keys(keys: KeyCounts | None) -> str:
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


def keys_json(keys: KeyCounts | None) -> dict[str, Any] | None:
    if keys is None:
        return None
    return keys.model_dump(include={"total", "cached", "built", "repeated"}) | {"left": keys.left}


def full_name(step: StepRecord) -> str:
    """The scope is part of it, since two SOCs can have a kernel of one name."""
    return f"{step.scope}/{step.name}"


def repro_command(build: str, step: StepRecord) -> str:
    return shlex.join(["farm", "repro", build, full_name(step), f"repro-{step.number}"])
