"""Turns a plan's operators into the steps that build them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from farm.action import Action, File
from farm.board.messages import ISOLATED, CacheUse, Needs, compiler_tag
from farm.cann.actions import Recipe, files_in, list_action
from farm.cann.inputs.caller import Caller
from farm.cann.inputs.sources import SourceScanner
from farm.cann.inputs.tiling_library import tiling_library
from farm.cann.names import OUTPUT_FOLDER
from farm.cann.output.lists import RULES_VERSION
from farm.cann.plan.plan import Kernel, Operator, Plan, split
from farm.cann.prepare.originals import Originals
from farm.cann.prepare.staleness import Stale, StaleKind, Staleness, describe_stale
from farm.cann.prepare.state import TreeState
from farm.cann.tree import Tree
from farm.coordinator.graph import Step, Target
from farm.errors import InputError
from farm.kernels.toolkit_choice import ToolkitChoice
from farm.kernels.user_paths import UserPaths
from farm.settings import Settings
from farm.store.snapshot import Snapshot


@dataclass(frozen=True)
class CompileOptions:
    # Flags for the compiler, besides each kernel's own.
    flags: Mapping[str, str] = field(default_factory=dict)
    cache: CacheUse = "use"
    compiler: str = "asc_opc"
    allow_stale: bool = False
    # The tree was just prepared, and what is still stale in these ways is only worth a warning.
    tolerated: Set[StaleKind] = frozenset()
    # A part of an operator goes only to a root that the user has named.
    publishes_parts: bool = False

    @property
    def selects_keys(self) -> bool:
        return "tiling_key" in self.flags


class CheckedOperator(NamedTuple):
    operator: Operator
    compiles: list[Step]
    # Its own copies that are stale, and why its sources cannot be gathered, if they cannot.
    stale: list[Stale]
    failure: InputError | None


class KernelSteps:
    """Snapshots what the operators of one tree or caller read for one SOC, and makes their steps."""

    def __init__(
        self,
        tree: Tree | None,
        soc: str,
        snapshot: Snapshot,
        settings: Settings,
        toolkit: ToolkitChoice,
        options: CompileOptions,
        caller: Caller | None = None,
        originals: Originals | None = None,
    ) -> None:
        self._originals = originals or (Originals(tree) if tree else None)
        self._library = tiling_library(tree, soc, snapshot, caller, toolkit.home)
        self._scanner = SourceScanner(
            tree, snapshot, settings.extra_inputs, toolkit.home, caller, toolkit.includes
        )
        self._snapshot, self._settings, self._options = snapshot, settings, options
        self._toolkit = toolkit.id_for(soc)
        tags = (f"soc:{soc}", f"toolkit:{self._toolkit}")
        isolation = [ISOLATED] if settings.isolation == "required" else []
        self._compile_needs = Needs(
            kind="compile", tags=(*tags, compiler_tag(options.compiler, self._toolkit), *isolation)
        )
        self._list_needs = Needs(kind="output_json", tags=(*tags, f"rules:{RULES_VERSION}"))
        self.tolerated: list[Stale] = []

    def recipe(self, script: Path) -> Recipe:
        sources = self._scanner.sources(script)
        return Recipe.of(self._options.compiler, sources, self._library, self._toolkit, self._snapshot)

    def user_paths(self, script: Path) -> UserPaths:
        return UserPaths(self._scanner.mounts(script), self._originals)

    def compiles(self, script: Path, kernels: Sequence[Kernel]) -> list[Step]:
        recipe = self.recipe(script)
        return [
            Step(
                kernel.name,
                self._compile_needs,
                partial(recipe.action, kernel, self._options.flags),
                self._settings.timeout,
                cache=self._options.cache,
                tiling_keys=self._settings.tiling_keys,
                shard=number,
                dtypes=partial(getattr, kernel, "dtypes"),
            )
            for number, shard in enumerate(split(kernels, self._settings.threads))
            for kernel in shard
        ]

    def sources_digest(self, operator: Operator) -> str:
        return self._scanner.sources(operator.script).digest

    def list_step(self, operator: Operator, compiles: Sequence[Step]) -> Step:
        def action() -> Action:
            # The compiler leaves out a kernel that has none of the tiling keys that were named.
            made = {step.name for step in compiles if step.result and step.result.outputs}
            if not (kernels := tuple(kernel for kernel in operator.kernels if kernel.name in made)):
                raise InputError(f"No kernel of {operator.type} has a tiling key that --tiling-key names.")
            return list_action(replace(operator, kernels=kernels), kernel_files(compiles), self._snapshot)

        name = f"{operator.list_name}.json"
        return Step(name, self._list_needs, action, self._settings.timeout, after=compiles)

    def refusals(self, operator: Operator, error: InputError) -> list[Step]:
        """Steps that only fail, for an operator whose sources cannot be gathered."""

        def refuse() -> Action:
            raise error

        return [Step(kernel.name, self._compile_needs, refuse, 1) for kernel in operator.kernels]

    def checked(self, operator: Operator, staleness: Staleness | None) -> CheckedOperator:
        failure, paths = None, {}
        try:
            steps = self.compiles(operator.script, operator.kernels)
            paths = self._scanner.sources(operator.script).inputs.files
        except InputError as error:
            steps, failure = self.refusals(operator, error), error
        stale = self._refused(staleness.of_copies(operator, paths)) if staleness else []
        return CheckedOperator(operator, steps, stale, failure)

    def each_operator(self, plan: Plan, state: TreeState) -> Iterator[tuple[Operator, list[Step]]]:
        """Each operator with its compile steps. After a stale file, it only searches for more."""
        staleness = None if self._options.allow_stale else Staleness(state)
        stale = self._refused(staleness.of_plan(plan)) if staleness else []
        for operator in plan.operators:
            _, steps, own, failure = self.checked(operator, staleness)
            stale += own
            # A stale file is the likelier cause, and has the simpler cure.
            if failure and not stale and not self._settings.keep_going:
                raise failure
            if not stale:
                yield operator, steps
        if stale:
            raise InputError(
                f"{describe_stale(stale)}\n"
                "Prepare the tree again, as `farm submit --prepare` does; --allow-stale builds it as it is."
            )

    def _refused(self, found: Iterable[Stale]) -> list[Stale]:
        refused: list[Stale] = []
        for stale in found:
            (self.tolerated if stale.kind in self._options.tolerated else refused).append(stale)
        return refused


class KernelTarget(Target):
    """Kernels of one operator. It words paths as the tree's user knows them, and delivers nothing."""

    def __init__(self, op_type: str, soc: str, steps: Sequence[Step], paths: UserPaths) -> None:
        super().__init__(op_type, soc, steps)
        self._paths, self._name_input = paths, cache(paths.name_input)

    def localise(self, text: str) -> str:
        return self._paths.localise(text)

    def name_input(self, path: str) -> str:
        return self._name_input(path)


def kernel_files(compiles: Sequence[Step], folder: str = OUTPUT_FOLDER) -> dict[str, File]:
    results = (step.result for step in compiles if step.result)
    return {name: file for result in results for name, file in files_in(folder, result.outputs).items()}
