"""Finds the steps that a user names, and reads their logs."""

import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cache

from farm.action import SANDBOX, digest_of
from farm.errors import InputError, suggestion
from farm.journal import UNFINISHED, UNSUCCESSFUL, Journal, StepRecord
from farm.report.formatting import full_name
from farm.store.reader import MissingBlob
from farm.store.store import Store
from farm.system.text import printable

_SANDBOX_PATH = re.compile(re.escape(SANDBOX) + r"/?([\w./+-]*)")


def matching(journal: Journal, pattern: str) -> list[StepRecord]:
    """By operator type, operator folder, name or scope/name: each a glob, in any letter case."""
    wanted = pattern.lower()

    def fits(step: StepRecord) -> bool:
        target, names = step.target.lower(), (step.name.lower(), full_name(step).lower())
        # A job's name can hold brackets, which a glob would not take literally.
        if wanted in names or wanted.replace("_", "") == target:
            return True
        return any(fnmatchcase(name, wanted) for name in (target, *names))

    return list(filter(fits, journal.steps.values()))


def containing(steps: Iterable[StepRecord], part: str) -> list[StepRecord]:
    """By any part of those names, so `resize_bilinear` finds ResizeBilinearV2 and its kernels.

    All steps share the letters of their scope, so it counts only as a whole tree or SOC, or before a slash.
    """
    wanted = _letters(part)
    is_glob = not set("*?[").isdisjoint(wanted)

    def fits(name: str) -> bool:
        return wanted in name or (is_glob and fnmatchcase(name, f"*{wanted}*"))

    def names(step: StepRecord) -> tuple[str, str]:
        return _letters(full_name(step) if "/" in wanted else step.name), _letters(step.target)

    @cache
    def is_scope(scope: str) -> bool:
        return wanted in (whole := _letters(scope), *re.split("[:@,]", whole))

    return [step for step in steps if is_scope(step.scope) or any(map(fits, names(step)))]


def _letters(name: str) -> str:
    return name.lower().replace("_", "")


def one_named(journal: Journal, name: str) -> StepRecord:
    """A wrapped command can compile one kernel several times. Its last failure is the one meant."""
    steps = [step for step in journal.steps.values() if name in (step.name, full_name(step))]
    steps = steps or [step for step in matching(journal, name) if not step.is_auxiliary]
    if not steps:
        raise unknown(journal, name)
    steps.sort(key=lambda step: step.state not in UNSUCCESSFUL)
    names = list(dict.fromkeys(map(full_name, steps)))
    if len(names) > 1:
        raise InputError(f"{name!r} fits {len(names):,} steps. Name one, such as {' or '.join(names[:3])}.")
    return max(steps, key=lambda step: (step.state in UNSUCCESSFUL, step.number))


def unknown(journal: Journal, name: str) -> InputError:
    known = {word for step in journal.work for word in (step.target, step.name)}
    return InputError(
        f"Build {journal.build.id} has no operator, kernel or job {name!r}."
        f"{suggestion(name.rpartition('/')[2], known)}"
    )


def log_text(store: Store, step: StepRecord) -> str | None:
    """Of a step that has ended."""
    try:
        text = store.get(step.log).decode(errors="backslashreplace") if step.log else None
    except MissingBlob:
        return None
    return text and readable(text)


def readable(log: str) -> str:
    """Paths are made relative to the sandbox, which is laid out like the tree."""
    return printable(_SANDBOX_PATH.sub(lambda found: os.path.normpath(found[1]), log))


def why_no_log(step: StepRecord) -> str:
    if step.log_file:
        return f"Its log is {step.log_file}, on the submitter's host."
    if step.state in UNFINISHED:
        return "It has printed nothing yet." if step.state == "running" else "It has not started."
    if step.log and step.cache_from and step.log != digest_of(b""):
        return f"It came from {step.cache_from}, and its log is not in this store."
    if step.log:
        return "It printed nothing." if step.log == digest_of(b"") else "Its log was removed from the store."
    return "It left no log."
