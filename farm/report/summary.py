"""The closing words on a build: text for people, and one JSON object for programs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from farm.journal import Journal, StepRecord
from farm.report.analysis import alike, key_totals
from farm.report.formatting import STATE_WORDS, describe_keys, keys_json, repro_command
from farm.report.tables import describe_counts
from farm.system.text import counted, duration, printable

MAX_NAMES = 8


def summary_json(journal: Journal) -> dict[str, Any]:
    build, counts = journal.build, journal.count()
    return {
        "build": build.id,
        "state": build.current_state,
        "exit_code": build.exit_code,
        "error": build.error or None,
        "seconds": round(build.seconds, 2),
        "toolkit": build.toolkit or None,
        "simulated": build.simulated,
        "outputs": build.outputs,
        "counts": {"total": len(journal.work)} | {state: counts.get(state, 0) for state in STATE_WORDS},
        "tiling_keys": keys_json(key_totals(journal.work)),
        "targets": [target.model_dump() for target in journal.targets],
        "failures": [_step_json(journal, step) for step in journal.failures],
        "skipped": [_step_json(journal, step) for step in journal.work if step.state == "skipped"],
        "warnings": build.warnings,
    }


def summary_text(journal: Journal) -> str:
    lines = [*_failure_lines(journal), *_skipped_lines(journal), *_delivery_lines(journal)]
    if keys := key_totals(journal.work):
        lines.append(f"Tiling keys: {describe_keys(keys)}.")
    lines.append(_headline(journal))
    if any(target.delivery in ("published", "unchanged") for target in journal.targets):
        lines += [f"Output: {output}" for output in journal.build.outputs]
    if journal.build.simulated:
        lines.append("SIMULATED: these kernels come from the simulated compiler, and do not run.")
    return printable("\n".join(lines))


def _headline(journal: Journal) -> str:
    build, work = journal.build, journal.work
    kinds = Counter("job" if step.kind == "job" else "kernel" for step in work)
    what = " and ".join(counted(number, kind) for kind, number in kinds.items()) or "nothing to build"
    parts = describe_counts(journal.count())
    verdict = {"built": "succeeded in", "running": "has run for", "failed": "FAILED after"}.get(
        build.current_state,
        f"{'ended in error' if build.state == 'error' else 'was ' + build.current_state} after",
    )
    return f"Build {build.id} {verdict} {duration(build.seconds)}: {what}" + (
        f" ({parts})." if parts else "."
    )


def failure_text(build: str, steps: Sequence[StepRecord]) -> str:
    """One report for steps that failed alike."""
    first = steps[0]
    lines = [f"{STATE_WORDS[first.state].upper()}: {_names([step.name for step in steps])} ({first.scope})"]
    details = [*first.beyond_diagnostics.splitlines(), *first.diagnostics.splitlines()]
    if first.action:
        details.append(f"Reproduce: {repro_command(build, first)}")
    return printable("\n".join(lines + [f"    {line}" for line in details]))


def _failure_lines(journal: Journal) -> Iterator[str]:
    return (failure_text(journal.build.id, steps) for steps in alike(journal.failures))


def _skipped_lines(journal: Journal) -> Iterator[str]:
    return (f"SKIPPED: {step.name}: {step.message}" for step in journal.work if step.state == "skipped")


def _delivery_lines(journal: Journal) -> Iterator[str]:
    wording = {
        "kept_previous": "Not published, so the previous files were kept",
        "missing": "Not published, and there are no previous files",
        "removed": "Removed, being gone from the tree",
    }
    several = len({target.scope for target in journal.targets}) > 1
    failed = {(step.scope, step.target) for step in journal.failures}
    for delivery, words in wording.items():
        chosen = [target for target in journal.targets if target.delivery == delivery]
        chosen.sort(key=lambda target: (target.scope, target.name) not in failed)
        if chosen:
            yield f"{words}: {_names([f'{t.name} ({t.scope})' if several else t.name for t in chosen])}."


def _names(names: Sequence[str]) -> str:
    more = len(names) - MAX_NAMES
    return ", ".join(names[:MAX_NAMES]) + (f" and {more:,} more" if more > 0 else "")


def _step_json(journal: Journal, step: StepRecord) -> dict[str, Any]:
    fields = {"name", "target", "scope", "state", "worker", "message", "diagnostics", "attempts"}
    repro = repro_command(journal.build.id, step) if step.action else None
    return step.model_dump(include=fields) | {"repro": repro}
