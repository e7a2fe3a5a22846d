"""All that a night says of how it differs from earlier ones."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from farm.journal import Journal, StepRecord
from farm.nightly.blame import TreeBlame
from farm.nightly.cell import Cell
from farm.nightly.manifest_diff import operators_with_other_objects
from farm.nightly.matrix import Matrix
from farm.nightly.standings import Key, Results, Slower, compare, earlier_results, failing_since, results_of
from farm.publish.archive import Archive
from farm.publish.run import Run
from farm.publish.run_manifest import RunManifest
from farm.system.text import listed


class NightComparison:
    def __init__(
        self, archive: Archive, journal: Journal, matrix: Matrix, tonight: RunManifest, slower: Slower
    ) -> None:
        """Tonight's manifest and results must not be in the archive yet."""
        runs = [run for run in archive.runs() if run.is_finished]
        self._tonight, self._green = tonight, archive.last_green()
        self._since: str | None
        self._since, earlier = next(earlier_results(runs), (None, Results()))
        unlisted = {step.scope for step in matrix.first_steps if step.state != "built" or journal.build.error}
        if journal.build.error or tonight.only:
            unlisted |= {key.scope for key, _ in earlier.standings}
        self.results = results_of(_wanted_steps(journal, matrix.cells), earlier, unlisted)
        self.results.failing_since = sorted(
            failing_since(self.results, tonight.run, earlier_results(runs)).items()
        )
        auxiliary = {Key(s.scope, s.target, s.name) for s in journal.failures if s.is_auxiliary}
        self._changes = compare(self._since, earlier, self.results, slower, never_added=auxiliary)
        ran = {key for key, result in earlier.standings if result.passed is not None} - set(earlier.idle)
        self._no_longer_run = [key for key in self.results.idle if key in ran]
        manifests = [run.manifest for run in runs if run.manifest]
        self._toolkit_before = next(filter(None, (_toolkits_of(one, tonight) for one in manifests)), None)
        self._changed_operators = list(self._find_changed_operators(manifests))
        previous = next((run for run in runs if run.name == self._since), None)
        self._commits_since = self._green or previous
        self._trees = [TreeBlame(cells, matrix.snapshot) for cells in matrix.cells_by_tree]
        newly_failing = {change.key for change in self._changes.found["newly_failing"]}
        for tree in self._trees if tonight.state != "cancelled" else ():
            tree.find(earlier, _commits_of(self._commits_since), self.results, newly_failing)
            self.results.last_tries += tree.last_tries
        commits = (one for tree in self._trees for one in tree.commits(_commits_of(self._commits_since)))
        self._commits = sorted(commits, key=lambda commit: (not commit.touches, not commit.touches_later))

    def notes(self) -> dict[str, list[str]]:
        """Titled lists of lines."""
        since, tonight = self._since, self._tonight
        start = f"the last green night, {self._green.name}" if self._green else since
        toolkit = self._toolkit_change()
        changes = {
            "Toolkit changed": [f"{toolkit['before']} before, {toolkit['now']} now"] if toolkit else [],
            **self._changes.notes(),
            f"No longer run since {since}": [key.text for key in self._no_longer_run],
            f"Changed objects since {since}": [
                f"{name} ({scope})" for scope, name in self._changed_operators
            ],
            "Commits that git cannot tell": [
                f"{tree.label}: {one}" for tree in self._trees for one in tree.doubts
            ],
            f"Commits since {start}": [commit.line() for commit in self._commits],
        }
        if not any(changes.values()):
            changes["Changes"] = [
                f"None since {since}." if since else "There is no earlier run to compare with."
            ]
        standing = {
            "Uncommitted edits": [_describe_edits(tree) for tree in self._trees if tree.edits.files],
            "Still failing": [
                f"{key.text}, since {run}" for key, run in self.results.failing_since if run != tonight.run
            ],
            "Left out": [f"{name} ({cell.scope})" for cell in tonight.cells for name in cell.left_out],
        }
        return {title: lines for title, lines in (changes | standing).items() if lines}

    def as_json(self) -> dict[str, Any]:
        return {
            "changes": self._changes.as_json(),
            "toolkit_change": self._toolkit_change(),
            "changed_operators": [{"scope": scope, "name": name} for scope, name in self._changed_operators],
            "no_longer_run": [key._asdict() for key in self._no_longer_run],
            "failing": [key._asdict() | {"since": run} for key, run in self.results.failing_since],
            "last_green": self._green.name if self._green else None,
            "commits": list(map(asdict, self._commits)),
            "unknown_commits": [
                {"tree": tree.label, "cause": one} for tree in self._trees for one in tree.doubts
            ],
            "uncommitted": [
                {
                    "tree": tree.label,
                    "files": sorted(tree.edits.files),
                    "touches": sorted(tree.touched_by_edits),
                }
                for tree in self._trees
                if tree.edits.files
            ],
            "left_out": [
                {"scope": c.scope, "name": name} for c in self._tonight.cells for name in c.left_out
            ],
        }

    def _toolkit_change(self) -> dict[str, str] | None:
        before, now = self._toolkit_before, self._tonight.toolkit_summary
        return {"before": before, "now": now} if before and now and before != now else None

    def _find_changed_operators(self, earlier: Sequence[RunManifest]) -> Iterator[tuple[str, str]]:
        for cell in self._tonight.cells:
            befores = (one for run in earlier for one in run.cells if one.scope == cell.scope)
            yield from ((cell.scope, name) for name in operators_with_other_objects(befores, cell))


def _toolkits_of(earlier: RunManifest, tonight: RunManifest) -> str:
    """A part of a night is compared with the same cells alone."""
    if not (tonight.only and earlier.cells):
        return earlier.toolkit_summary
    scopes = {cell.scope for cell in tonight.cells}
    same = [cell for cell in earlier.cells if cell.scope in scopes]
    return earlier.model_copy(update={"cells": same}).toolkit_summary if same else ""


def _commits_of(run: Run | None) -> dict[str, str]:
    cells = run.manifest.cells if run and run.manifest else ()
    return {cell.scope: cell.commit for cell in cells if cell.commit}


def _wanted_steps(journal: Journal, cells: Sequence[Cell]) -> Iterator[StepRecord]:
    """Under a command, what was compiled ahead in vain differs from night to night."""
    wanted = {step.record.number for cell in cells for step in cell.steps}
    return (step for step in journal.steps.values() if step.kind != "compile" or step.number in wanted)


def _describe_edits(tree: TreeBlame) -> str:
    blame = (
        f", which can have broken {listed(sorted(tree.touched_by_edits))}" if tree.touched_by_edits else ""
    )
    return f"{tree.label}: {listed(sorted(tree.edits.files))}{blame}"
