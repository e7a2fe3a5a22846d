"""Marks the commits that can have broken what fails, and keeps each mark for as long as that fails."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial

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
from farm.system.git import COMMIT_SHOWN
from farm.system.text import listed

# A farm error says nothing of the sources.
OWN_FAILURES: tuple[StepState, ...] = ("failed", "timed_out")
WHOLE_CELL = ""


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
        """`earlier_commits` has those of the night before, by scope."""
        has_failed = any(_own_failures(cell) for cell in self._cells)
        if any(cell.commit for cell in self._cells) or (self._folder / ".git").exists() or has_failed:
            with self._noting_doubts():
                self.edits = uncommitted_edits(self._state) if self._folder.is_dir() else self.edits
        for cell in self._cells:
            tries = {one.target: one for one in earlier.last_tries if one.scope == cell.scope}
            if not earlier.last_tries and (commit := earlier_commits.get(cell.scope)):
                tries[WHOLE_CELL] = LastTry(cell.scope, WHOLE_CELL, commit)
            keys = {key: result.passed for key, result in tonight.standings if key.scope == cell.scope}
            new = {key.target for key in newly_failing if key in keys}
            self.last_tries += self._tries_after(cell, tries, keys, new) if cell.commit else tries.values()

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
            commits, doubt = self._commits_between(olds[-1], known[-1].commit or "")
            found = {one.id: MarkedCommit(self.label, one.id, one.author, one.subject) for one in commits}
            self.doubts |= dict.fromkeys(filter(None, [doubt]))
        for one in sorted(self.last_tries, key=lambda one: one.target):
            for suspect in one.suspects or ():
                marked = found.setdefault(suspect.commit, MarkedCommit(self.label, *suspect[:3]))
                names = marked.touches_later if suspect.came_later else marked.touches
                names += {self._name_of(one.scope, one.target)} - set(names)
        return list(found.values())

    def _tries_after(
        self,
        cell: Cell,
        before: Mapping[str, LastTry],
        keys: Mapping[Key, bool | None],
        newly_failing: Collection[str],
    ) -> Iterator[LastTry]:
        """`keys` says of each of the cell's steps whether it passed when it last ran."""
        assert cell.commit
        steps = [step.record for step in (cell.first_step.step, *cell.steps)]
        tried = {s.name for s in steps if s.state in (*SUCCEEDED, *OWN_FAILURES) or s.is_auxiliary}
        untried, failures = {key.target for key in keys if key.name not in tried}, _own_failures(cell)
        whole, failing = before.get(WHOLE_CELL), {key.target for key in keys if keys[key] is False}
        if cell.first_step.state == "built":
            yield LastTry(cell.scope, WHOLE_CELL, cell.commit)
        elif whole:
            yield whole
        for target in sorted({key.target for key in keys}):
            last = before.get(target) or (whole and whole._replace(target=target))
            now = LastTry(cell.scope, target, last.commit if last and target in untried else cell.commit)
            if target in failures:
                is_new = target in newly_failing or (target in before and before[target].suspects is None)
                yield self._with_suspects(cell, failures[target], last, now, is_new=is_new)
            elif target not in untried:
                yield now
            elif last:
                yield last if target in failing else last._replace(suspects=None)

    def _with_suspects(
        self, cell: Cell, steps: Sequence[Step], last: LastTry | None, now: LastTry, *, is_new: bool
    ) -> LastTry:
        assert cell.commit
        old = last.commit if last else cell.commit
        commits, doubt = self._commits_between(old, cell.commit)
        suspects = {one.commit: one for one in (last and last.suspects) or ()}
        with self._noting_doubts():
            causes = self._causes(old, cell.commit)
            for place in causes.of(self._describe(cell, steps), must_find_one=is_new and bool(last)):
                if place == 0:
                    self.touched_by_edits.add(self._name_of(now.scope, now.target))
                else:
                    commit = commits[place - 1]
                    suspects.setdefault(commit.id, Suspect(*commit[:3], came_later=not is_new))
        if doubt:
            self.doubts[doubt] = None
        # If git lacks a part of the history, the next night asks for it again.
        if doubt and last and is_new:
            return last._replace(suspects=list(suspects.values()) or None)
        return now._replace(suspects=list(suspects.values()))

    def _causes_between(self, old: str, new: str) -> Causes:
        changes = [self.edits, *(commit.changes for commit in self._commits_between(old, new).commits)]
        return Causes(self._state, changes, is_operator_tree=not self._cells[0].tree.command)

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
