"""Which kernels and jobs have fared otherwise than in the night before."""

import contextlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ValidationError

from farm.journal import SUCCEEDED, UNSUCCESSFUL, StepRecord, Text
from farm.publish.run import Run
from farm.system.text import duration

RESULTS_FILE = "results.json"
TITLES = {
    "newly_failing": "Newly failing",
    "fixed": "Fixed",
    "added": "Added",
    "removed": "Removed",
    "slower": "Much slower",
}


class Key(NamedTuple):
    scope: str
    target: str
    name: str

    @property
    def text(self) -> str:
        return self.name if self.name.endswith(f" {self.scope}") else f"{self.name} ({self.scope})"


class StepResult(NamedTuple):
    # None if it has yet to be run.
    passed: bool | None
    seconds: float


class Suspect(NamedTuple):
    commit: str
    author: Text
    subject: Text
    # The target was failing already.
    came_later: bool


class LastTry(NamedTuple):
    """The commit at which all steps of an operator, or a cell's `prepare` or `command`, last ran."""

    scope: str
    # The empty target stands for the operators that have no entry yet.
    target: str
    commit: str
    # While it fails: the commits that can be the cause, and whether the cause must be among those.
    suspects: tuple[Suspect, ...] = ()
    has_all_suspects: bool = False


class Results(BaseModel):
    """The last word on each kernel and job. What a night could not try keeps its earlier result."""

    version: Literal[1] = 1
    standings: list[tuple[Key, StepResult]] = []
    # The scopes of which no night has had the whole list yet, so that nothing in them counts as added.
    unlisted: list[str] = []
    # The run since which each failure has failed. The first release did not note that.
    failing_since: list[tuple[Key, str]] = []
    # The jobs that this night skipped, or could not run.
    idle: list[Key] = []
    # Releases before 0.3 did not note these.
    last_tries: list[LastTry] = []


class Slower(NamedTuple):
    ratio: float
    seconds: float

    def holds(self, before: float, now: float) -> bool:
        return now >= before * self.ratio and now - before >= self.seconds


class StepChange(NamedTuple):
    key: Key
    before: float | None
    now: float | None

    def line(self, *, timed: bool) -> str:
        times = f": {duration(self.before or 0)} before, {duration(self.now or 0)} now" if timed else ""
        return self.key.text + times


@dataclass
class Changes:
    since: str | None
    found: dict[str, list[StepChange]] = field(default_factory=lambda: {kind: [] for kind in TITLES})

    def notes(self) -> dict[str, list[str]]:
        """Titled lists of lines."""
        return {
            f"{TITLES[kind]} since {self.since}": [change.line(timed=kind == "slower") for change in changes]
            for kind, changes in self.found.items()
            if changes
        }

    def as_json(self) -> dict[str, Any]:
        return {"since": self.since} | {
            kind: [key._asdict() | {"seconds_before": before, "seconds": now} for key, before, now in changes]
            for kind, changes in self.found.items()
        }


def earlier_results(runs: Iterable[Run]) -> Iterator[tuple[str, Results]]:
    """Those of each run that finished, red or green, with its name."""
    for run in runs:
        with contextlib.suppress(OSError, ValidationError):
            yield run.name, Results.model_validate_json((run.folder / RESULTS_FILE).read_bytes())


def failing_since(tonight: Results, run: str, earlier: Iterable[tuple[str, Results]]) -> dict[Key, str]:
    since = {key: run for key, result in tonight.standings if result.passed is False}
    open_ended = set(since)
    for name, results in earlier:
        if not open_ended:
            break
        noted = dict(results.failing_since)
        open_ended &= {key for key, result in results.standings if result.passed is False}
        since |= {key: noted.get(key, name) for key in open_ended}
        open_ended -= noted.keys()
    return since


def results_of(steps: Iterable[StepRecord], earlier: Results, unlisted: Collection[str]) -> Results:
    """`unlisted` are the scopes that may have more than `steps` shows, such as one that was not prepared."""
    before = dict(earlier.standings)
    standings = {key: result for key, result in before.items() if key.scope in unlisted}
    idle = []
    for step in steps:
        key = Key(step.scope, step.target, step.name)
        # A list or an index counts only from the night on which it first fails.
        if step.is_auxiliary and key not in before and step.state not in UNSUCCESSFUL:
            continue
        if step.kind == "job" and step.state in ("skipped", "not_run"):
            idle.append(key)
        if step.state in (*SUCCEEDED, *UNSUCCESSFUL):
            standings[key] = StepResult(step.state in SUCCEEDED, step.seconds_uncached)
        else:
            standings[key] = before.get(key, StepResult(None, 0))
    listed = {key.scope for key in before} - set(earlier.unlisted)
    return Results(standings=sorted(standings.items()), unlisted=sorted(set(unlisted) - listed), idle=idle)


def compare(
    since: str | None, earlier: Results, tonight: Results, slower: Slower, never_added: Collection[Key] = ()
) -> Changes:
    changes = Changes(since)
    before, now = dict(earlier.standings), dict(tonight.standings)
    for key in sorted(before.keys() | now.keys()) if since else ():
        old, new = before.get(key), now.get(key)
        kinds = {
            "newly_failing": new and new.passed is False and not (old and old.passed is False),
            "fixed": old and new and old.passed is False and new.passed,
            "added": not old and key.scope not in earlier.unlisted and key not in never_added,
            "removed": not new,
            "slower": old and new and old.passed and new.passed and slower.holds(old.seconds, new.seconds),
        }
        for kind in filter(kinds.get, kinds):
            changes.found[kind].append(
                StepChange(key, old.seconds if old else None, new.seconds if new else None)
            )
    return changes
