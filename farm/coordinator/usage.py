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
from farm.stats.record import BuildUsage, OperatorUse, Part, Waits
from farm.system.git import DIRTY, commit_of, name_and_head
from farm.system.threads import TIDYING_SECONDS, in_background

Answer = TypeVar("Answer")


class CellSource(NamedTuple):
    """What a night knows of one of its cells."""

    repository: str
    soc: str
    commit: str
    toolkit: str
    # It has no debugging flags, so its figures can be compared with other nights'.
    is_usual: bool


@dataclass
class _Tree:
    """The checkout of any other build. git answers in the background, since it can take a while."""

    folder: Path
    is_usual: bool
    name_and_head: Future[tuple[str, str]]
    commit: Future[str | None] | None = None


class Usage(Observer):
    def __init__(self, user: str) -> None:
        self._user = user
        self._tree: _Tree | None = None
        self._cells: dict[str, CellSource] = {}
        # By scope and operator: kernels, seconds, tiling keys, object bytes, and kernels of unknown size.
        self._results: dict[tuple[str, str], tuple[float, ...]] = defaultdict(lambda: (0,) * 5)
        self._waits: dict[int, Waits] = defaultdict(Waits)
        self._waits_so_far = Waits()

    def note_tree(self, folder: Path, *, is_usual: bool = False) -> None:
        """The build `is_usual` if it compiles whole operators, with no debugging flags. For any thread."""
        self._tree = _Tree(folder, is_usual, in_background(partial(name_and_head, folder)))

    def note_cell(self, scope: str, source: CellSource) -> None:
        """For any thread."""
        self._cells[scope] = source

    def step_succeeded(self, step: StepRecord, result: Result) -> None:
        if step.kind == "compile":
            keys = result.tiling_keys.total if result.tiling_keys else 0
            figures = (
                1,
                result.seconds,
                keys,
                result.object_bytes,
                bool(result.outputs and not result.object_bytes),
            )
            operator = step.scope, step.target
            self._results[operator] = tuple(map(add, self._results[operator], figures))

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
            waits={hour: Waits(*(round(one, 1) for one in waits)) for hour, waits in self._waits.items()},
            parts=parts or [Part(repository=tree.repository, soc="", commit=tree.commit)],
        )

    def _note_waits(self, build: BuildRecord) -> None:
        if split := build.time_split:
            now = Waits(split.waiting_for_worker, split.waiting_for_slot, split.short_of_slots)
            if now != self._waits_so_far:
                hour, more = time.gmtime(build.updated).tm_hour, map(sub, now, self._waits_so_far)
                self._waits[hour], self._waits_so_far = Waits(*map(add, self._waits[hour], more)), now

    def _tree_source(self, build: BuildRecord) -> CellSource:
        if not (tree := self._tree):
            return CellSource("", "", "", "", is_usual=False)
        name, head = _if_ready(tree.name_and_head) or (tree.folder.name, "")
        later = _if_ready(tree.commit) if tree.commit else None
        commit = later if later == head + DIRTY else head
        return CellSource(name, "", commit, build.toolkit, tree.is_usual and later == head)

    def _part(self, scope: str, steps: Sequence[StepRecord], tree: CellSource) -> Part:
        kernels: dict[str, list[StepRecord]] = defaultdict(list)
        for step in steps:
            if step.kind == "compile":
                kernels[step.target].append(step)
        source = self._cells.get(scope) or tree._replace(soc=scope if kernels else "")
        # Edits that are not committed belong to no point in the repository's history.
        is_measured = source.is_usual and not source.commit.endswith(DIRTY)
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
        use = OperatorUse(steps[0].target, _slot_seconds(steps))
        kernels, seconds, keys, size, unknown = self._results[steps[0].scope, use.name]
        # A kernel that was built twice would count twice.
        is_whole = (
            kernels == len({step.name for step in steps}) == sum(one.state in SUCCEEDED for one in steps)
        )
        if not (is_measured and is_whole):
            return use
        return OperatorUse(*use[:2], int(kernels), round(seconds, 1), int(keys), 0 if unknown else int(size))


def _slot_seconds(steps: Sequence[StepRecord]) -> float:
    return round(sum(step.slot_seconds * step.slots for step in steps), 2)


def _if_ready(answer: Future[Answer]) -> Answer | None:
    with contextlib.suppress(TimeoutError):
        return answer.result(TIDYING_SECONDS)
    return None
