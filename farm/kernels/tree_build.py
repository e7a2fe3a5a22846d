"""The producer behind `farm submit` in a tree: it prepares what is needed, and then plans and submits."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

from farm.coordinator.build import Build
from farm.errors import FarmError
from farm.kernels.output_paths import output_paths, output_roots
from farm.kernels.planning import plan_for_building
from farm.kernels.prepare import needed_preparation
from farm.kernels.prepare_step import prepare_in
from farm.kernels.request import Request
from farm.kernels.selection import Selection
from farm.kernels.steps import CompileOptions
from farm.kernels.submit import submit
from farm.kernels.toolkit_choice import check_toolkit
from farm.publish.locks import tree_lock
from farm.services import Services
from farm.settings import Settings


class TreeBuild:
    """It holds the tree's lock until the sources are read, or until it is closed."""

    def __init__(
        self, request: Request, settings: Settings, options: CompileOptions, say: Callable[[str], None]
    ) -> None:
        """It finds all the mistakes in the input that can be found without preparing."""
        self._options = options
        with ExitStack() as reading:
            self._take_alone = reading.enter_context(tree_lock(request.root, say, alone=False))
            self._selection = selection = Selection(request, settings)
            self._preparation = needed_preparation(selection)
            self._selected = None if self._preparation else plan_for_building(self._selection)
            self.socs = [plan.soc for plan in self._selected.plans] if self._selected else selection.socs
            output_paths(selection.state.tree, self.socs or [""], request.output, simulate=request.simulate)
            self.close = reading.pop_all().close

    def produce(self, build: Build) -> None:
        if self._preparation:
            # Preparing may fail, and the build then never comes to its plans.
            build.usage.note_tree(self._selection.request.root)
        if self._preparation and not self._prepare(build):
            return
        selected, request = self._selected or plan_for_building(self._selection), self._selection.request
        for line in selected.lines:
            build.say(line)
        for warning in selected.warnings:
            build.warn(warning)
        build.send(partial(setattr, build.services, "socs", [plan.soc for plan in selected.plans]))
        build.send(partial(build.journal.extra_json.update, selected.extra_json))
        roots = output_roots(selected.plans, request.output, simulate=request.simulate)
        submit(build, roots, self._options, partial(self._when_read, build), self._selection.state)

    def _when_read(self, build: Build) -> None:
        build.describe(extent=self._selection.describe_limit())
        self._selection.state.files.save_memo()
        self.close()

    def _prepare(self, build: Build) -> bool:
        # What others do in the tree can take any time, so the user may leave.
        if self._take_alone(build.say_and_accept_input):
            self._selection = Selection(self._selection.request, build.settings)
            self._preparation = needed_preparation(self._selection)
        if not self._preparation:
            return True
        if not self._preparation.only_copies:
            check_toolkit(build.services)
            build.send(partial(_start_embedded_worker, build.services))
        if not (prepared := prepare_in(build, self._selection, self._preparation)):
            return False
        self._selection, self._options = (
            prepared,
            replace(self._options, tolerated=self._preparation.tolerated),
        )
        return True


def _start_embedded_worker(services: Services) -> None:
    """It is then ready when cmake has ended. If it cannot start, all kernels may yet be in the cache."""
    if services.socs and not services.is_remote:
        with suppress(FarmError):
            _ = services.board
