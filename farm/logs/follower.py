"""Prints logs as they grow, with a heading whenever it turns to another."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from farm.board.messages import LogSoFar
from farm.errors import FarmError
from farm.journal import SUCCEEDED, UNFINISHED, Journal, StepRecord
from farm.logs.reader import LogReader
from farm.logs.sections import attempt_lines, closing_lines, heading, joined, named
from farm.report.step_logs import readable, unknown
from farm.status import FarmStatus


@dataclass
class _Shown:
    """What has been printed of one attempt's log."""

    token: str
    heading: str
    position: int = 0
    text: str = ""


class Follower:
    def __init__(self, status: FarmStatus, op: str | None, write: Callable[[str], None]) -> None:
        self._status, self._reader, self._op, self._output = status, LogReader(status), op, write
        self._shown: dict[int, _Shown] = {}
        self._ended: set[int] = set()
        self._heading, self._is_mid_line = "", False

    def follow(self, first: Journal) -> Journal:
        """Returns the last reading, once the steps of `op`, or else all, have ended."""
        if not self._op:
            self._ended = {step.number for step in first.work if step.state in SUCCEEDED}
        for journal in self._status.follow(first):
            steps = named(journal, self._op) if self._op else journal.work
            if not steps and self._op and (journal.build.has_all_steps or journal.build.state != "running"):
                raise unknown(journal, self._op)
            try:
                self._print_news(journal, steps)
            except FarmError:
                # After an outage, the next reading brings the same news.
                if journal.build.state != "running":
                    raise
            # Until then, a glob or another SOC may add steps of that name.
            if self._op and journal.build.has_all_steps and self._ended >= {step.number for step in steps}:
                break
        self._end_line()
        return journal

    def _print_news(self, journal: Journal, steps: Sequence[StepRecord]) -> None:
        for number, log in self._reader.so_far(journal.build, steps).items():
            self._print_growth(journal.steps[number], log)
        for step in steps:
            if step.state in UNFINISHED:
                self._ended.discard(step.number)
            elif step.number not in self._ended:
                if self._op or step.state not in ("cached", "not_run") or step.stopped:
                    self._print_end(journal, step)
                self._ended.add(step.number)

    def _print_growth(self, step: StepRecord, log: LogSoFar) -> None:
        shown = self._shown.get(step.number)
        if not shown or shown.token != log.token:
            # What it has followed, it does not repeat.
            attempts = joined(*attempt_lines(step, with_output=not shown))
            shown = self._shown[step.number] = _Shown(log.token, heading(step))
            self._heading = ""
            self._turn_to(shown.heading)
            self._write(attempts)
        if text := readable(log.as_text(since=shown.position)):
            self._turn_to(shown.heading)
            self._write(text)
        shown.position, shown.text = log.start + len(log.data), shown.text + text

    def _print_end(self, journal: Journal, step: StepRecord) -> None:
        text, shown = self._reader.whole(journal.build, step), self._shown.pop(step.number, None)
        if not (shown and shown.text):
            self._turn_to(heading(step))
            self._write(text or "")
        elif text and text != shown.text:
            self._turn_to(shown.heading)
            if not text.startswith(shown.text):
                self._end_line()
                self._write("[farm: the whole log follows]\n")
            self._write(text.removeprefix(shown.text))
        self._turn_to(heading(step))
        self._end_line()
        self._write(joined(*closing_lines(journal, step, shown.text if shown and not text else text)))

    def _turn_to(self, new_heading: str) -> None:
        if new_heading != self._heading:
            self._end_line()
            self._write(joined(new_heading))
            self._heading = new_heading

    def _end_line(self) -> None:
        self._write("\n" * self._is_mid_line)

    def _write(self, text: str) -> None:
        if text:
            self._output(text)
            self._is_mid_line = not text.endswith("\n")
