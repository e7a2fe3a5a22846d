"""All that a night says of how it differs from earlier ones."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from farm.journal import Journal
from farm.nightly.cell import Cell
from farm.nightly.commits import commits_between
from farm.nightly.manifest_diff import operators_with_other_objects
from farm.nightly.matrix import Matrix
from farm.nightly.standings import Key, Results, Slower, compare, earlier_results, failing_since, results_of
from farm.publish.archive import Archive
from farm.publish.run import Run
from farm.publish.run_manifest import RunManifest
from farm.system.git import COMMIT_SHOWN


class NewCommit(NamedTuple):
    tree: str
    commit: str
    author: str
    subject: str
    # The newly failing operators whose files it has changed.
    touches: list[str]

    def line(self) -> str:
        blame = f", which touched {', '.join(self.touches)}" if self.touches else ""
        return f"{self.tree} {self.commit[:COMMIT_SHOWN]} {self.subject} ({self.author}){blame}"


class NightComparison:
    def __init__(
        self, archive: Archive, journal: Journal, matrix: Matrix, tonight: RunManifest, slower: Slower
    ) -> None:
        """Tonight's manifest and results must not be in the archive yet."""
        runs = [run for run in archive.runs() if run.is_finished]
        self._tonight, self._green = tonight, archive.last_green()
        self._since: str | None
        self._since, earlier = next(earlier_results(runs), (None, Results()))
        unlisted = {
            step.scope for step in matrix.preparations if step.state != "built" or journal.build.error
        }
        if journal.build.error or tonight.only:
            unlisted |= {key.scope for key, _ in earlier.standings}
        self.results = results_of(journal.steps.values(), earlier, unlisted)
        self.results.failing_since = sorted(
            failing_since(self.results, tonight.run, earlier_results(runs)).items()
        )
        auxiliary = {Key(s.scope, s.target, s.name) for s in journal.failures if s.is_auxiliary}
        self._changes = compare(self._since, earlier, self.results, slower, never_added=auxiliary)
        ran = {key for key, result in earlier.standings if result.passed is not None} - set(earlier.idle)
        self._no_longer_run = [key for key in self.results.idle if key in ran]
        manifests = [run.manifest for run in runs if run.manifest]
        self._toolkit_before = next((one.toolkit_summary for one in manifests if one.toolkit_summary), None)
        self._changed_operators = list(self._find_changed_operators(manifests))
        self._unknown_commits: list[str] = []
        commits = self._find_commits(self._green, matrix.cells) if self._green else ()
        self._commits = sorted(commits, key=lambda commit: not commit.touches)

    def notes(self) -> dict[str, list[str]]:
        """Titled lists of lines."""
        since, green, tonight = self._since, self._green.name if self._green else "", self._tonight
        toolkit = self._toolkit_change()
        changes = {
            "Toolkit changed": [f"{toolkit['before']} before, {toolkit['now']} now"] if toolkit else [],
            **self._changes.notes(),
            f"No longer run since {since}": [key.text for key in self._no_longer_run],
            f"Changed objects since {since}": [
                f"{name} ({scope})" for scope, name in self._changed_operators
            ],
            f"Commits since the last green night, {green}": [
                *(commit.line() for commit in self._commits),
                *self._unknown_commits,
            ],
        }
        if not any(changes.values()):
            changes["Changes"] = [
                f"None since {since}." if since else "There is no earlier run to compare with."
            ]
        standing = {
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
            "commits": [commit._asdict() for commit in self._commits],
            "left_out": [
                {"scope": c.scope, "name": name} for c in self._tonight.cells for name in c.left_out
            ],
        }

    def _toolkit_change(self) -> dict[str, str] | None:
        before, now = self._toolkit_before, self._tonight.toolkit_summary
        return {"before": before, "now": now} if before and now and before != now else None

    def _find_changed_operators(self, earlier: Sequence[RunManifest]) -> Iterator[tuple[str, str]]:
        for cell in self._tonight.cells:
            # A night in which the cell was not prepared knows nothing of it.
            befores = (one for run in earlier for one in run.cells if one.scope == cell.scope and one.files)
            if before := next(befores, None):
                yield from ((cell.scope, name) for name in operators_with_other_objects(before, cell))

    def _find_commits(self, green: Run, cells: Sequence[Cell]) -> Iterator[NewCommit]:
        failing = {(change.key.scope, change.key.target) for change in self._changes.found["newly_failing"]}
        then = {
            cell.tree: cell.commit for cell in (green.manifest.cells if green.manifest else ()) if cell.commit
        }
        for label, last in {cell.tree.label: cell for cell in cells if cell.commit}.items():
            if not (last.commit and (old := then.get(label))):
                continue
            folder = last.tree.folder.resolve()
            sources = {
                (target.operator.type, target.operator.name, cell.soc): {
                    os.path.relpath(path, folder) for path in target.originals()
                }
                for cell in cells
                for target in cell.operators
                if cell.tree.label == label and (cell.scope, target.name) in failing
            }
            if (commits := commits_between(folder, old, last.commit)) is None:
                self._unknown_commits.append(
                    f"{label}: git cannot list them. Fetch the history back to {old}."
                )
            for commit in commits or ():
                touched = {
                    op_type for (op_type, name, _), files in sources.items() if commit.touches(files, name)
                }
                yield NewCommit(label, commit.id, commit.author, commit.subject, sorted(touched))
