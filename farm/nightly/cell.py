"""One SOC of one tree: it is prepared, joins the build, and has its output checked."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from farm.action import File
from farm.cann.check.audit import audit
from farm.cann.names import INDEX_NAME
from farm.cann.plan.plan import Plan, Planner, plans_of
from farm.cann.prepare.record import drop_unfinished_record
from farm.cann.tree import CMAKE_CACHE, LIMIT, open_tree
from farm.coordinator.build import Build
from farm.coordinator.graph import Target
from farm.coordinator.local_step import LocalStep
from farm.errors import InputError
from farm.journal import Text
from farm.kernels.output_paths import default_root
from farm.kernels.output_root import OutputRoot
from farm.kernels.provenance import deleted_operators
from farm.kernels.request import Request
from farm.kernels.selection import Selection
from farm.kernels.steps import CompileOptions
from farm.kernels.submit import OperatorTarget, add_plan, start_publishing
from farm.kernels.toolkit_choice import ToolkitChoice
from farm.nightly.commits import commit_of
from farm.nightly.config import TreeConfig
from farm.nightly.selection import planner_of
from farm.system.commands import Commands
from farm.system.files import digest_of_file, write_atomically

MAX_PROBLEMS = 10


class AddedByPackage(BaseModel):
    version: Literal[1] = 1
    paths: list[Text]


class Cell:
    """It has a plan and a root once its kernels have joined the build."""

    def __init__(self, build: Build, tree: TreeConfig, soc: str) -> None:
        self.tree, self.soc, self.scope = tree, soc, f"{tree.label}:{soc}"
        self.preparing = LocalStep("prepare", self.scope, build.report)
        # It writes the index and checks the root. Like a list, it shows only if it fails.
        self.kernels = LocalStep("kernels", self.scope, build.report, kind="output_json")
        self.commit: str | None = None
        self.plan: Plan | None = None
        self.root: OutputRoot | None = None
        self.planner: Planner | None = None
        self.left_out: list[str] = []
        self.operators: list[OperatorTarget] = []
        # The digest of each file that the runtime reads, by its path in the root, when all was published.
        self.files: dict[str, str] = {}
        self._build = build
        self._removals: list[Target] = []

    @property
    def is_published(self) -> bool:
        return all(target.is_settled for target in (*self._removals, *self.operators))

    def prepare(self, commands: Commands, log: Path) -> None:
        folder = self.tree.folder
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder. Correct the tree's path in the nightly file.")
        try:
            if command := self.tree.prepare_for(self.soc):
                self._build.say(f"Preparing {self.scope}.")
                commands.run(command, folder, log)
                drop_unfinished_record(open_tree(folder))
        finally:
            self.commit = commit_of(folder)

    def make_plan(self) -> Plan:
        tree, folder = self.tree, self.tree.folder
        settings = self._build.settings.model_copy(
            update={"profile": tree.profile or self._build.settings.profile}
        )
        planner = planner_of(tree, self.soc, settings.profile)
        selection = Selection(Request(planner.tree.root, [self.soc], tree.ops, tree.exclude), settings)
        selection.refuse_unconfigured()
        self.planner, self.left_out = planner, planner.narrow(tree.ops, tree.exclude)
        (plan,) = plans_of([planner])
        if not plan.operators:
            causes = ["Its `ops` and `exclude` leave none."] if self.left_out else plan.warnings[:3]
            raise InputError(" ".join([f"{folder} has no kernels for {self.soc}.", *causes]))
        # The root is to hold this plan and no more, so what earlier builds left of the rest is removed.
        # But an operator that the night wants is not removed merely because it is not configured.
        if extent := "" if selection.is_configured_for_all() else selection.describe_limit():
            root = default_root(plan.tree, self.soc, simulate=self._build.services.simulate)
            plan = replace(plan, deleted=deleted_operators(selection.state, root, self.soc))
            plan.warnings.append(f"{extent} The cmake option {LIMIT} leaves out the others.")
        return replace(
            plan, complete=not extent, warnings=[f"{tree.label}: {text}" for text in plan.warnings]
        )

    def join(self, plan: Plan, toolkit: ToolkitChoice, options: CompileOptions) -> None:
        """The targets are held back until the snapshot is whole, so a cell joins entirely or not at all."""
        build = self._build
        path = default_root(plan.tree, self.soc, simulate=build.services.simulate)
        _check_writable(path)
        if self.tree.prepare:
            # make knows better than file times do which sources the library has.
            options = replace(options, tolerated={"library"})
        targets: list[OperatorTarget] = []
        self.root = add_plan(build, plan, path, toolkit, options, targets.append)
        self.plan, self.operators = plan, targets
        if self.root.flags:
            build.warn(f"{self.scope} is built with {' '.join(self.root.flags)}, as its {CMAKE_CACHE} asks.")
        for target in targets:
            target.scope = self.scope
            build.add(target)

    def start_publishing(self) -> None:
        assert self.root
        # The root stays locked until the night ends.
        self._build.at_end(self.root.write_index_and_close)
        self._removals = start_publishing(self._build, self.root, self.scope)

    def finish(self, *, is_awaited: bool) -> None:
        """For when it is published."""
        if self.root:
            for warning in self.root.write_index():
                self._build.warn(warning)
            self.files = self._files_now()
        if not (self.root and self.plan and all(step.result for one in self.operators for step in one.steps)):
            self.kernels.end("not_run", "not every kernel was built")
            return
        with self.kernels.running():
            built = {
                path: file.digest for operator in self.operators for path, file in operator.files.items()
            }
            # The audit checks the index.
            built |= {path: digest for path, digest in self.files.items() if path == self._index}
            findings = audit(self.plan, self.root.path, ignored=self._added_by_package())
            errors = [one.message for one in findings if one.severity == "error"]
            self._refuse("is not what this night built", errors or list(_differences(built, self.files)))
            if is_awaited:
                self.kernels.outputs = self._snapshot()

    def check_unchanged(self, when: str) -> None:
        self._refuse(f"was changed {when}", list(_differences(self.files, self._files_now())))

    def note_added_by_package(self) -> None:
        """A package command may add files beside the lists. Later nights allow them."""
        if added := {
            path for path in self._files_now().keys() - self.files.keys() if path.startswith("config/")
        }:
            note = AddedByPackage(paths=sorted(added | self._added_by_package()))
            write_atomically(self._added_note, note.model_dump_json().encode())

    def _added_by_package(self) -> set[str]:
        with contextlib.suppress(OSError, ValidationError):
            noted = AddedByPackage.model_validate_json(self._added_note.read_bytes()).paths
            return set(noted) - {f"config/{self.soc}/{one.operator.list_name}.json" for one in self.operators}
        return set()

    @property
    def _added_note(self) -> Path:
        assert self.root
        return self.root.path / f".farm/added-by-package/{self.soc}.json"

    @property
    def _index(self) -> str:
        return f"config/{self.soc}/{INDEX_NAME}"

    def _snapshot(self) -> dict[str, File]:
        assert self.root
        files = {
            path: File(digest=self._build.snapshot.add_file(self.root.path / path).digest)
            for path in self.files
        }
        self._refuse(
            "was changed", list(_differences(self.files, {p: file.digest for p, file in files.items()}))
        )
        return {f"kernels/{self.tree.label}/{self.soc}/{path}": file for path, file in files.items()}

    def _files_now(self) -> dict[str, str]:
        assert self.root
        root = self.root.path
        paths = sorted(
            path for folder in (root / self.soc, root / "config" / self.soc) for path in folder.rglob("*")
        )
        names, ignored = (
            (str(path.relative_to(root)) for path in paths if not path.is_dir()),
            self._added_by_package(),
        )
        return {name: _digest(root / name) for name in names if name not in ignored}

    def _refuse(self, verdict: str, problems: Sequence[str]) -> None:
        if problems and self.root:
            more = [f"and {len(problems) - MAX_PROBLEMS:,} more"] * (len(problems) > MAX_PROBLEMS)
            fix = "Delete what does not belong there, and stop whatever else writes to it."
            raise InputError(
                "\n".join([f"{self.root.path} {verdict}. {fix}", *problems[:MAX_PROBLEMS], *more])
            )


def _digest(path: Path) -> str:
    try:
        return digest_of_file(path) if path.is_file() else "no file"
    except OSError:
        return "unreadable"


def _differences(built: dict[str, str], found: dict[str, str]) -> Iterator[str]:
    for path in sorted(built.keys() | found.keys()):
        if built.get(path) != found.get(path):
            how = "is missing" if path not in found else "differs" if path in built else "is not tonight's"
            yield f"{path} {how}."


def _check_writable(root: Path) -> None:
    """Once a cell has joined the build, a root that cannot be opened would end the night for every tree."""
    nearest = next(path for path in (root / ".farm", root, *root.parents) if os.path.lexists(path))
    if not (os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)):
        raise InputError(
            f"Cannot publish to {root}: {nearest} is not a folder that this user can write to. "
            "Remove it, or change its owner."
        )
