"""The wording that all views share."""

import shlex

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


def full_name(step: StepRecord) -> str:
    """The scope is part of it, since two SOCs can have a kernel of one name."""
    return f"{step.scope}/{step.name}"


def repro_command(build: str, step: StepRecord) -> str:
    return shlex.join(["farm", "repro", build, full_name(step), f"repro-{step.number}"])
