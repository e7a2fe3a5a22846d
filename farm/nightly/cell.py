"""One SOC of one tree with one toolkit: what a night knows of it, however it is built."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from farm.action import File
from farm.cann.compiler.environment import toolkit_environment
from farm.coordinator.build import Build
from farm.coordinator.graph import LocalOutcome, Step
from farm.coordinator.local_step import LocalStep
from farm.coordinator.usage import CellSource
from farm.errors import InputError
from farm.kernels.steps import CompileOptions
from farm.kernels.toolkit_choice import ToolkitChoice
from farm.nightly.rounds import Round
from farm.publish.locks import held_variable
from farm.publish.run import Run
from farm.system.commands import Commands
from farm.system.git import commit_of, name_and_head
from farm.toolkits import toolkit_script, with_toolkit


@dataclass(frozen=True)
class Night:
    """What the steps of a night share."""

    build: Build
    options: CompileOptions
    run: Run
    commands: Commands
    rounds: Sequence[Round]
    has_jobs: bool
    # By the name that trees give them. They are chosen before any step starts.
    toolkits: dict[str | None, ToolkitChoice] = field(default_factory=dict)
    # The names of the steps that jobs wait for. It is complete once the job files are read.
    awaited: set[str] = field(default_factory=set)

    def is_in_round_folder(self, path: str) -> bool:
        """Whether a path in the run lies in a folder that one round has for itself."""
        return any(path.startswith(f"{one.package_path}/") for one in self.rounds if not one.is_whole_tree)


class Cell(ABC):
    def __init__(self, night: Night, own_round: Round, soc: str, verb: str) -> None:
        self.round, self.tree, self.soc, self.scope = own_round, own_round.tree, soc, own_round.scope(soc)
        self.log = night.run.log(f"{verb}/{own_round.label}.{soc}")
        # It runs the tree's `prepare` or `command`, and adds the cell's kernels to the build.
        self.first_step = LocalStep(verb, self.scope, self._begin, log_file=self.log)
        self.kernels = LocalStep("kernels", self.scope, self._check, role="check")
        self.commit: str | None = None
        self.toolkit: str | None = None
        # The digest of each file that the runtime reads, by its path in an output root, when all was built.
        self.files: dict[str, str] = {}
        self.output: Path | None = None
        # The type of each operator, by its folder.
        self.operators: dict[str, str] = {}
        # The steps of those operators. The build may have others, which nobody has asked for.
        self._steps: list[Step] = []
        self.left_out: list[str] = []
        self.flags: list[str] = []
        self._night, self._build = night, night.build
        settings = night.build.settings
        own = {"profile": self.tree.profile or settings.profile}
        self.settings = with_toolkit(settings, own_round.toolkit).model_copy(update=own)

    @property
    def choice(self) -> ToolkitChoice:
        return self._night.toolkits[self.round.toolkit]

    @property
    def steps(self) -> list[Step]:
        """A build that ends early may not have taken them all."""
        return [step for step in self._steps if step.is_added]

    def command_variables(self) -> dict[str, str]:
        """A toolkit that is one of several is sourced, since a command cannot know which it is."""
        settings, variables = self.settings, held_variable()
        script = toolkit_script(settings)
        if script and (script != settings.toolkit_env or self.tree.toolkits or self.tree.command):
            variables = toolkit_environment(script) | variables | {"FARM_TOOLKIT_ENV": str(script)}
        return variables | ({"FARM_TOOLKIT": settings.toolkit} if settings.toolkit else {})

    @abstractmethod
    def _add_kernels(self) -> None: ...

    @abstractmethod
    def _check(self) -> LocalOutcome: ...

    def _begin(self) -> None:
        if not self.tree.folder.is_dir():
            raise InputError(
                f"{self.tree.folder} is not a folder. Correct the tree's path in the nightly file."
            )
        is_whole = False
        try:
            self._add_kernels()
            is_whole = True
        finally:
            # Afterwards, since the tree's own command may pull.
            self.commit = commit_of(self.tree.folder)
            repository, _ = name_and_head(self.tree.folder)
            is_comparable = is_whole and not self.flags
            source = CellSource(repository, self.soc, self.commit or "", self.toolkit or "", is_comparable)
            self._build.usage.note_cell(self.scope, source)

    def _give_to_jobs(self, snapshot: Callable[[], Mapping[str, str]]) -> LocalOutcome:
        """`snapshot` adds the cell's files to the build's snapshot, and returns their digests."""
        files = snapshot() if self.kernels.step.name in self._night.awaited else {}
        folder = f"kernels/{self.round.label}/{self.soc}"
        return LocalOutcome(outputs={f"{folder}/{path}": File(digest=d) for path, d in files.items()})
