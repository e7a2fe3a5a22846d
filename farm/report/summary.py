"""The closing words on a build: text for people, and one JSON object for programs."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from farm.journal import Journal, StepRecord
from farm.report.analysis import alike, hosts_of_all, key_totals, retried
from farm.report.formatting import (
    STATE_WORDS,
    describe_keys,
    describe_time_split,
    full_name,
    keys_json,
    repro_command,
    step_json,
    waiting_mattered,
)
from farm.report.tables import counts_json, describe_by_noun, toolkit_line
from farm.system.text import counted, duration, listed, printable

MAX_NAMES = 8
MAX_NOTE_LINES = 20


def summary_json(journal: Journal) -> dict[str, Any]:
    build = journal.build
    return {
        "build": build.id,
        "state": build.current_state,
        "exit_code": build.exit_code,
        "error": build.error or None,
        "seconds": round(build.seconds, 2),
        "time_split": build.time_split and build.time_split.model_dump(),
        "toolkit": build.toolkit or None,
        "toolkits": build.all_toolkits,
        "not_isolated": build.not_isolated,
        "simulated": build.simulated,
        "outputs": build.outputs,
        "cancelled_by": build.cancelled_by or None,
        **counts_json(journal.count(), journal.count_by_noun()),
        "preparing_seconds": journal.preparation.seconds if journal.preparation else 0,
        "extent": build.extent or None,
        "cache_from": _hits_by_source(journal),
        "not_saved": build.not_saved,
        "tiling_keys": keys_json(key_totals(journal.work)),
        "targets": [target.model_dump() for target in journal.targets],
        "failures": [_step_json(journal, step) for step in journal.failures],
        "skipped": [_step_json(journal, step) for step in journal.work if step.state == "skipped"],
        "stopped": [_step_json(journal, step) for step in journal.stopped],
        "retried": len(retried(journal)),
        "leftovers": [
            step.model_dump(include={"name", "scope", "leftovers"}) for step in journal.work if step.leftovers
        ],
        "not_in_index": build.not_in_index,
        "warnings": build.warnings,
        **journal.extra_json,
    }


def summary_text(journal: Journal) -> str:
    lines = [
        *_note_lines(journal),
        *_failure_lines(journal),
        *_elsewhere_lines(journal),
        *_stopped_lines(journal),
        *_skipped_lines(journal),
        *_leftover_lines(journal),
        *_delivery_lines(journal),
    ]
    if again := retried(journal):
        attempts, lost = sum(len(step.attempts) for step in again), sum(step.seconds_lost for step in again)
        lines.append(
            f"Tried again: {listed([step.name for step in again])}. "
            f"{counted(attempts, 'earlier attempt')} took {duration(lost)}."
        )
    if keys := key_totals(journal.work):
        lines.append(f"Tiling keys: {describe_keys(keys)}.")
    if sources := _hits_by_source(journal):
        own = journal.count().get("cached", 0) - sum(sources.values())
        others = ", ".join(f"{hits:,} from {address}" for address, hits in sources.items())
        lines.append(f"Cache hits: {own:,} from the store, {others}.")
    if journal.preparation and journal.preparation.state == "built":
        lines.append(f"Preparing the tree took {duration(journal.preparation.seconds)}.")
    if journal.build.time_split and waiting_mattered(journal.build):
        lines.append(describe_time_split(journal.build.time_split))
    lines += [*_isolation_lines(journal), *toolkit_line(journal.build)]
    lines += filter(None, [journal.build.extent, _headline(journal)])
    if any(target.delivery in ("published", "unchanged") for target in journal.targets):
        lines += [f"Output: {output}" for output in journal.build.outputs]
    if journal.build.not_saved:
        lines.append(f"NOT SAVED in {journal.build.bucket}: {'; '.join(journal.build.not_saved)}.")
    if journal.build.simulated:
        lines.append("SIMULATED: these kernels come from the simulated compiler, and do not run.")
    if journal.build.not_in_index:
        names = listed(journal.build.not_in_index)
        lines.append(f"NOT IN THE INDEX: the runtime will not find {names}. `farm check` says why.")
    return printable("\n".join(lines))


def _note_lines(journal: Journal) -> Iterator[str]:
    for title, entries in journal.notes.items():
        yield f"{title}:"
        yield from (f"    {entry}" for entry in entries[:MAX_NOTE_LINES])
        if rest := entries[MAX_NOTE_LINES:]:
            yield f"    and {len(rest):,} more"
    if journal.notes and journal.build.run:
        yield f"Report: {journal.build.run}/report.html"


def _isolation_lines(journal: Journal) -> Iterator[str]:
    causes = journal.build.not_isolated
    for cause in dict.fromkeys(causes.values()):
        yield f"Not isolated on {listed([name for name in causes if causes[name] == cause])}, since {cause}"


def _hits_by_source(journal: Journal) -> dict[str, int]:
    hits = Counter(step.cache_from for step in journal.work if step.state == "cached" and step.cache_from)
    return dict.fromkeys(journal.build.cache_from, 0) | hits


def _headline(journal: Journal) -> str:
    build = journal.build
    no_steps = {"built": "nothing to build", "running": "not planned yet"}.get(build.current_state)
    what = describe_by_noun(journal.count_by_noun()) or no_steps or "nothing was built"
    if journal.preparation and journal.preparation.state != "built":
        what = "preparing the tree" if build.current_state == "running" else "the tree was not prepared"
    verdict = {"built": "succeeded in", "running": "has run for", "failed": "FAILED after"}.get(
        build.current_state,
        f"{'ended in error' if build.state == 'error' else 'was ' + build.current_state} after",
    )
    return f"Build {build.id} {verdict} {duration(build.seconds)}: {what}."


def failure_text(build: str, steps: Sequence[StepRecord]) -> str:
    """One report for steps that failed alike."""
    first = steps[0]
    hosts = hosts_of_all(steps)
    names = [f"{step.name} [{', '.join(step.dtypes)}]" if step.dtypes else step.name for step in steps]
    scopes = listed(list(dict.fromkeys(step.scope for step in steps)))
    what = f"{listed(list(dict.fromkeys(names)))} ({scopes})" + (f" on {listed(hosts)}" if hosts else "")
    lines = [f"{STATE_WORDS[first.state].upper()}: {what}"]
    details = [*first.beyond_diagnostics.splitlines(), *first.diagnostics.splitlines()]
    details += (f"What it made: {step.partial_outputs}" for step in steps[:MAX_NAMES] if step.partial_outputs)
    details += [f"Reproduce: {repro_command(build, first)}"] if first.action else []
    if steps[1:] or first.is_preparation:
        details.append(f"`farm logs {build}` shows {'the others' if steps[1:] else 'all of it'}.")
    return printable("\n".join(lines + [f"    {line}" for line in details]))


def _failure_lines(journal: Journal) -> Iterator[str]:
    return (failure_text(journal.build.id, steps) for steps in alike(journal.failures))


def _elsewhere_lines(journal: Journal) -> Iterator[str]:
    if journal.failures and journal.build.bucket and not journal.build.not_saved:
        store = shlex.quote(journal.build.bucket)
        yield f"On another host, set FARM_STORE={store} for `farm logs` and `farm repro`."


def _stopped_lines(journal: Journal) -> Iterator[str]:
    stopped = journal.stopped
    for step in stopped[:MAX_NAMES]:
        seconds = step.elapsed_seconds(journal.build.updated)
        yield f"STOPPED: {full_name(step)} on {step.worker}, after {duration(seconds)}"
    if stopped[MAX_NAMES:]:
        yield f"STOPPED: {len(stopped) - MAX_NAMES:,} more"
    if any(step.log for step in stopped):
        yield f"    `farm logs {journal.build.id}` shows what was printed until then."


def _skipped_lines(journal: Journal) -> Iterator[str]:
    return (f"SKIPPED: {step.name}: {step.message}" for step in journal.work if step.state == "skipped")


def _leftover_lines(journal: Journal) -> Iterator[str]:
    for step in journal.work:
        if step.leftovers:
            yield (
                f"KILLED: {step.name} left {listed(step.leftovers)} running. Its outputs may be cut short, "
                "and are not cached. Make the job wait for what it starts, or end it."
            )


def _delivery_lines(journal: Journal) -> Iterator[str]:
    wording = {
        "kept_previous": "Not published, so the previous files were kept",
        "missing": "Not published, and there are no previous files",
        "removed": "Removed, because they are excluded or no longer in the tree",
    }
    several = len({target.scope for target in journal.targets}) > 1
    failed = {(step.scope, step.target) for step in journal.failures}
    for delivery, words in wording.items():
        chosen = [target for target in journal.targets if target.delivery == delivery]
        chosen.sort(key=lambda target: (target.scope, target.name) not in failed)
        if chosen:
            yield f"{words}: {listed([f'{t.name} ({t.scope})' if several else t.name for t in chosen])}."


def _step_json(journal: Journal, step: StepRecord) -> dict[str, Any]:
    fields = {"name", "target", "scope", "state", "worker", "message", "diagnostics", "attempts", "dtypes"}
    repro = repro_command(journal.build.id, step) if step.action else None
    return step_json(step, fields) | {"repro": repro, "partial_outputs": step.partial_outputs or None}
