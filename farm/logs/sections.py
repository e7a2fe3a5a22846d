"""Which steps `farm logs` shows, and the lines that it puts around each log."""

import textwrap
import time
from collections.abc import Iterator

from farm.journal import SUCCEEDED, UNSUCCESSFUL, Journal, StepRecord
from farm.report.formatting import ENDING_WORDS, describe_keys, ending_of, full_name, repro_command
from farm.report.step_logs import containing, matching, readable, why_no_log
from farm.system.text import duration, printable


def named(journal: Journal, op: str) -> list[StepRecord]:
    """A whole name wins over a part of one. A list is shown if it has failed, or is the only match."""
    whole = matching(journal, op)
    shown = [step for step in whole if not step.is_auxiliary or step.state in UNSUCCESSFUL]
    return shown or containing(journal.work, op) or whole


def section(journal: Journal, step: StepRecord, text: str | None) -> str:
    return joined(
        heading(step), *attempt_lines(step), (text or "").rstrip("\n"), *closing_lines(journal, step, text)
    )


def joined(*lines: str) -> str:
    return "".join(f"{printable(line)}\n" for line in lines if line)


def heading(step: StepRecord) -> str:
    place = f" on {step.worker}" if step.worker and step.state not in ("cached", "waiting") else ""
    after = f" after {duration(step.elapsed_seconds(time.time()))}" if step.stopped else ""
    return f"==> {full_name(step)}: {ENDING_WORDS[ending_of(step)]}{place}{after} <=="


def attempt_lines(step: StepRecord, *, with_output: bool = True) -> Iterator[str]:
    for attempt in step.attempts:
        yield f"An earlier attempt, on {attempt.worker}: {attempt.message}"
        if with_output:
            yield textwrap.indent(readable(attempt.output).rstrip("\n"), "  | ")


def closing_lines(journal: Journal, step: StepRecord, text: str | None) -> Iterator[str]:
    if text is None:
        yield from (why_no_log(step), step.diagnostics)
    if step.state == "running" and step.tiling_keys:
        yield f"Tiling keys: {describe_keys(step.tiling_keys)}."
    # The message of a failed compile is a line of its log, with other paths.
    if step.state not in SUCCEEDED and not step.stopped and (not text or step.beyond_diagnostics):
        yield step.message
    if step.action and (step.state in UNSUCCESSFUL or step.stopped):
        yield f"Reproduce: {repro_command(journal.build.id, step)}"
