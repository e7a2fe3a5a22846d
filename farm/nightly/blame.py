"""Marks the commits that can have broken what fails, and keeps each mark for as long as that fails."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import NamedTuple

from farm.action import Inputs
from farm.cann.affected.operators import ChangedFiles
from farm.cann.inputs.includes import find_includes
from farm.cann.prepare.state import TreeState
from farm.cann.tree import open_tree
from farm.coordinator.graph import Step
from farm.errors import InputError
from farm.journal import SUCCEEDED, StepState
from farm.kernels.comparison import uncommitted_edits
from farm.nightly.causes import Causes, Failure
from farm.nightly.cell import Cell
from farm.nightly.commits import commits_between
from farm.nightly.standings import Key, LastTry, Results, Suspect
from farm.store.snapshot import Snapshot
from farm.system.git import COMMIT_SHOWN, DIRTY
from farm.system.text import listed

# A farm error says nothing of the sources.
OWN_FAILURES: tuple[StepState, ...] = ("failed", "timed_out")
NEW_TARGETS = ""
UNCOMMITTED = "uncommitted"


class _Outcome(NamedTuple):
    """How an operator, or a cell's `prepare` or `command`, has fared tonight."""

    # Its steps that have failed by their own fault.
    failures: list[Step]
    # All of its steps have run, to any end.
    has_run: bool
    # These two also go by the last results of the steps that have not run.
    is_failing: bool
    is_newly_failing: bool


@dataclass
class MarkedCommit:
    tree: str
    commit: str
    author: str
    subject: str
    # The failing operators that it can have broken, and those that were failing before it touched them.
    touches: list[str] = field(default_factory=list)
    touches_later: list[str] = field(default_factory=list)

    def line(self) -> str:
        later = [name for name in self.touches_later if name not in self.touches]
        marks = [f", which can have broken {listed(self.touches)}"] * bool(self.touches)
        marks += [f", which touched the already failing {listed(later)}"] * bool(later)
        return f"{self.tree} {self.commit[:COMMIT_SHOWN]} {self.subject} ({self.author}){''.join(marks)}"


class TreeBlame:
    """For the cells of one tree, which must still be locked."""

    def __init__(self, cells: Sequence[Cell], snapshot: Snapshot) -> None:
        self.label, self._folder = cells[0].tree.label, cells[0].tree.folder
        self.last_tries: list[LastTry] = []
        # What git could not tell.
        self.doubts: dict[str, None] = {}
        self.edits = ChangedFiles({})
        # The failing operators that the uncommitted edits can have broken.
        self.touched_by_edits: set[str] = set()
        self._cells, self._snapshot = cells, snapshot
        self._commits_between = cache(partial(commits_between, self._folder))
        self._causes = cache(self._causes_between)

    def find(
        self,
        earlier: Results,
        earlier_commits: Mapping[str, str],
        tonight: Results,
        newly_failing: Collection[Key],
    ) -> None:
        """Finds the suspects. Results before 0.3 have no tries, so `earlier_commits`, by scope, stand in."""
        has_failed = any(_own_failures(cell) for cell in self._cells)
        if any(cell.commit for cell in self._cells) or (self._folder / ".git").exists() or has_failed:
            with self._noting_doubts():
                self.edits = uncommitted_edits(self._state) if self._folder.is_dir() else self.edits
        for cell in self._cells:
            tries = {one.target: one for one in earlier.last_tries if one.scope == cell.scope}
            if not earlier.last_tries and (commit := earlier_commits.get(cell.scope)):
                tries[NEW_TARGETS] = LastTry(cell.scope, NEW_TARGETS, commit)
            if cell.commit:
                self.last_tries += self._tries_after(cell, tries, _outcomes(cell, tonight, newly_failing))
            else:
                self.last_tries += tries.values()

    def commits(self, since: Mapping[str, str]) -> list[MarkedCommit]:
        """Those after the commits in `since`, by scope, and any older one that is still a suspect."""
        found: dict[str, MarkedCommit] = {}
        known = [cell for cell in self._cells if cell.commit]
        # The tree's `toolkits` or `socs` may have changed since.
        olds = [
            commit
            for scope, commit in since.items()
            if scope.startswith((f"{self.label}:", f"{self.label}@"))
        ]
        if known and olds:
            commits, doubt, _ = self._commits_between(olds[-1], known[-1].commit or "")
            found = {one.id: MarkedCommit(self.label, one.id, one.author, one.subject) for one in commits}
            self.doubts |= dict.fromkeys(filter(None, [doubt]))
        for one in sorted(self.last_tries, key=lambda one: one.target):
            for suspect in one.suspects:
                marked = found.setdefault(suspect.commit, MarkedCommit(self.label, *suspect[:3]))
                names = marked.touches_later if suspect.came_later else marked.touches
                names += {self._name_of(one.scope, one.target)} - set(names)
        return list(found.values())

    def _tries_after(
        self, cell: Cell, before: Mapping[str, LastTry], outcomes: Mapping[str, _Outcome]
    ) -> Iterator[LastTry]:
        """For each target of the cell: the commit at which it has last run by now, and its suspects."""
        assert cell.commit
        for_new_targets = before.get(NEW_TARGETS)
        if cell.first_step.state == "built":
            yield LastTry(cell.scope, NEW_TARGETS, cell.commit)
        elif for_new_targets:
            yield for_new_targets
        for target, outcome in outcomes.items():
            last = before.get(target) or (for_new_targets and for_new_targets._replace(target=target))
            if outcome.failures and last:
                yield self._with_suspects(cell, last, outcome)
            elif outcome.failures or outcome.has_run:
                yield LastTry(cell.scope, target, cell.commit, has_all_suspects=bool(outcome.failures))
            elif last:
                yield last if outcome.is_failing else LastTry(cell.scope, target, last.commit)

    def _with_suspects(self, cell: Cell, last: LastTry, outcome: _Outcome) -> LastTry:
        assert cell.commit
        is_new, name = outcome.is_newly_failing or not last.has_all_suspects, self._name_of(*last[:2])
        commits, doubt, is_cut_off = self._commits_between(last.commit, cell.commit)
        found: list[str] = []
        with self._noting_doubts():
            failure = self._describe(cell, outcome.failures)
            found = self._causes(last.commit, cell.commit).of(failure, must_find_one=is_new)
        if UNCOMMITTED in found:
            self.touched_by_edits.add(name)
        if is_new and not found and last.commit.endswith(DIRTY):
            doubt = doubt or f"{name} last ran with uncommitted edits, which may have hidden its failure."
        self.doubts |= dict.fromkeys(filter(None, [doubt]))
        suspects = {
            one.id: Suspect(one.id, one.author, one.subject, not is_new) for one in commits if one.id in found
        }
        suspects |= {one.commit: one for one in last.suspects}
        # The cause may be in a commit that git will have another night.
        is_open = is_new and (is_cut_off or UNCOMMITTED in found)
        commit = cell.commit if outcome.has_run and not (is_new and is_cut_off) else last.commit
        return LastTry(last.scope, last.target, commit, tuple(suspects.values()), not is_open)

    def _causes_between(self, old: str, new: str) -> Causes:
        changes = {commit.id: commit.changes() for commit in self._commits_between(old, new).commits}
        is_operator_tree = not self._cells[0].tree.command
        return Causes(self._state, {UNCOMMITTED: self.edits} | changes, is_operator_tree=is_operator_tree)

    def _describe(self, cell: Cell, steps: Sequence[Step]) -> Failure:
        if (first := steps[0].record).is_local:
            return Failure(cell.soc, text=f"{' '.join(first.message.splitlines())}\n{first.diagnostics}")
        digests = set()
        for step in steps:
            with contextlib.suppress(InputError):
                digests.add(step.action().inputs)
        sandboxes = (self._snapshot.parsed(digest, Inputs.model_validate_json) for digest in digests)
        files = {(os.path.basename(p), file.digest) for one in sandboxes for p, file in one.files.items()}
        # A list is made from kernels, which the snapshot does not have.
        sources = (digest for _, digest in files if digest in self._snapshot)
        included = (one for digest in sources for one in self._snapshot.parsed(digest, find_includes))
        absent = {os.path.basename(one.name) for one in included} - {name for name, _ in files}
        return Failure(cell.soc, first.target, files, absent)

    def _name_of(self, scope: str, target: str) -> str:
        is_first_step = any(cell.first_step.name == target for cell in self._cells)
        return f"{target} {scope}" if is_first_step else target

    @cached_property
    def _state(self) -> TreeState:
        settings = self._cells[-1].settings
        return TreeState(open_tree(self._folder, settings.profile), settings.home)

    @contextlib.contextmanager
    def _noting_doubts(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.doubts[str(error)] = None


def _outcomes(cell: Cell, tonight: Results, newly_failing: Collection[Key]) -> dict[str, _Outcome]:
    """By target."""
    failures, first = _own_failures(cell), cell.first_step
    ran = {
        s.name for s in cell.steps if s.record.state in (*SUCCEEDED, *OWN_FAILURES) or s.record.is_auxiliary
    }
    # A command that has stopped at a kernel has not shown whether the rest of it works.
    ran |= {first.step.name} if first.state == "built" or first.name in failures else set()
    passed: dict[str, dict[Key, bool | None]] = defaultdict(dict)
    for key, result in tonight.standings:
        if key.scope == cell.scope:
            passed[key.target][key] = result.passed
    return {
        target: _Outcome(
            failures.get(target, []),
            has_run=all(key.name in ran for key in own),
            is_failing=False in own.values(),
            is_newly_failing=any(key in newly_failing for key in own),
        )
        for target, own in passed.items()
    }


def _own_failures(cell: Cell) -> dict[str, list[Step]]:
    """By target. A command that has failed with a kernel is no failure of its own."""
    failures: dict[str, list[Step]] = defaultdict(list)
    for step in cell.steps:
        if step.record.state in OWN_FAILURES:
            failures[step.target.name].append(step)
    is_explained = failures or any(step.record.state == "error" for step in cell.steps)
    if cell.first_step.state in OWN_FAILURES and not is_explained:
        failures[cell.first_step.name].append(cell.first_step.step)
    return failures
