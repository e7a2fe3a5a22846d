"""Gathers the record that is kept of a build: what it used, saved and waited for, and at which commits."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, TimeoutError
from dataclasses import dataclass
from functools import partial
from operator import add, sub
from pathlib import Path
from typing import NamedTuple, TypeVar

from farm.action import Result
from farm.coordinator.recorder import Observer
from farm.journal import SUCCEEDED, BuildRecord, Journal, StepRecord
from farm.stats.record import BuildUsage, OperatorUse, Part, WaitedSeconds
from farm.system.git import DIRTY, commit_of, name_and_head
from farm.system.threads import TIDYING_SECONDS, in_background

Answer = TypeVar("Answer")


class CellSource(NamedTuple):
    """What a night knows of one of its cells."""

    repository: str
    soc: str
    commit: str
    toolkit: str
    # All of its kernels are known, and it has no debugging flags.
    is_comparable: bool


@dataclass
class _Tree:
    """The checkout of any other build. git answers in the background, since it can take a while."""

    folder: Path
    is_comparable: bool
    name_and_head: Future[tuple[str, str]]
    commit: Future[str | None] | None = None


@dataclass
class _ResultSums:
    kernels: int = 0
    seconds: float = 0
    tiling_keys: int = 0
    object_bytes: int = 0
    lacks_a_size: bool = False


class UsageRecorder(Observer):
    def __init__(self, user: str) -> None:
        self._user = user
        self._tree: _Tree | None = None
        self._cells: dict[str, CellSource] = {}
        # By scope and operator.
        self._results: dict[tuple[str, str], _ResultSums] = defaultdict(_ResultSums)
        self._waits: dict[int, WaitedSeconds] = defaultdict(WaitedSeconds)
        self._waits_so_far = WaitedSeconds()

    def note_tree(self, folder: Path, *, is_comparable: bool = False) -> None:
        """A build `is_comparable` if it has whole operators and no debugging flags. For any thread."""
        self._tree = _Tree(folder, is_comparable, in_background(partial(name_and_head, folder)))

    def note_cell(self, scope: str, source: CellSource) -> None:
        """For any thread."""
        self._cells[scope] = source

    def step_succeeded(self, step: StepRecord, result: Result) -> None:
        if step.kind == "compile":
            sums = self._results[step.scope, step.target]
            sums.kernels += 1
            sums.seconds += result.seconds
            sums.tiling_keys += result.tiling_keys.total if result.tiling_keys else 0
            sums.object_bytes += result.object_bytes
            sums.lacks_a_size |= bool(result.outputs and not result.object_bytes)

    def step_changed(self, step: StepRecord) -> None:
        # Only now, since a build that compiles nothing should not wait for git to look at every file.
        if step.state == "running" and step.kind == "compile" and (tree := self._tree) and not tree.commit:
            tree.commit = in_background(partial(commit_of, tree.folder))

    def ticked(self, journal: Journal) -> None:
        self._note_waits(journal.build)

    def record(self, journal: Journal) -> BuildUsage:
        """For a build that has ended."""
        self._note_waits(build := journal.build)
        scopes: dict[str, list[StepRecord]] = defaultdict(list)
        for step in journal.work:
            if not step.is_local:
                scopes[step.scope].append(step)
        tree = self._tree_source(build)
        # A cell counts even if it has failed before it had any kernel.
        parts = [self._part(scope, scopes[scope], tree) for scope in {**self._cells, **scopes}]
        return BuildUsage(
            id=build.id,
            command=build.command,
            user=self._user,
            state=build.state,
            simulated=build.simulated,
            started=round(build.started, 3),
            seconds=round(build.seconds, 1),
            waits={
                hour: WaitedSeconds(*(round(one, 1) for one in waits)) for hour, waits in self._waits.items()
            },
            parts=parts or [Part(repository=tree.repository, soc="", commit=tree.commit)],
        )

    def _note_waits(self, build: BuildRecord) -> None:
        if split := build.time_split:
            now = WaitedSeconds(split.waiting_for_worker, split.waiting_for_slot, split.short_of_slots)
            if now != self._waits_so_far:
                hour, more = time.gmtime(build.updated).tm_hour, map(sub, now, self._waits_so_far)
                self._waits[hour], self._waits_so_far = WaitedSeconds(*map(add, self._waits[hour], more)), now

    def _tree_source(self, build: BuildRecord) -> CellSource:
        if not (tree := self._tree):
            return CellSource("", "", "", "", is_comparable=False)
        name, head = _if_ready(tree.name_and_head) or (tree.folder.name, "")
        later = _if_ready(tree.commit) if tree.commit else None
        commit = later if later == head + DIRTY else head
        return CellSource(name, "", commit, build.toolkit, tree.is_comparable and later == head)

    def _part(self, scope: str, steps: Sequence[StepRecord], tree: CellSource) -> Part:
        kernels: dict[str, list[StepRecord]] = defaultdict(list)
        for step in steps:
            if step.kind == "compile":
                kernels[step.target].append(step)
        source = self._cells.get(scope) or tree._replace(soc=scope if kernels else "")
        # Edits that are not committed belong to no point in the repository's history.
        is_measured = source.is_comparable and not source.commit.endswith(DIRTY)
        operators = (self._operator(own, is_measured=is_measured) for own in kernels.values())
        return Part(
            repository=source.repository,
            soc=source.soc,
            cell=scope if scope in self._cells else "",
            commit=source.commit,
            toolkit=source.toolkit,
            slot_seconds=_slot_seconds(steps),
            saved_seconds=round(sum(step.seconds_saved * step.slots for step in steps), 2),
            operators=[
                one for one in operators if one.slot_seconds or (one.kernels and scope in self._cells)
            ],
        )

    def _operator(self, steps: Sequence[StepRecord], *, is_measured: bool) -> OperatorUse:
        name, used = steps[0].target, _slot_seconds(steps)
        sums, succeeded = self._results[steps[0].scope, name], sum(one.state in SUCCEEDED for one in steps)
        # A kernel that was built twice would count twice.
        if not (is_measured and sums.kernels == succeeded == len({step.name for step in steps})):
            return OperatorUse(name, used)
        size = 0 if sums.lacks_a_size else sums.object_bytes
        return OperatorUse(name, used, sums.kernels, round(sums.seconds, 1), sums.tiling_keys, size)


def _slot_seconds(steps: Sequence[StepRecord]) -> float:
    return round(sum(step.slot_seconds * step.slots for step in steps), 2)


def _if_ready(answer: Future[Answer]) -> Answer | None:
    with contextlib.suppress(TimeoutError):
        return answer.result(TIDYING_SECONDS)
    return None
