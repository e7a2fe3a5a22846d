"""The producer behind `farm submit`: each operator of a plan becomes a target in an output root."""

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from farm.action import File, Result
from farm.cann.compiler.debug_flags import configured_flags, with_flags
from farm.cann.names import LIST_FILE, WORK_FOLDER
from farm.cann.plan.plan import Operator, Plan
from farm.cann.prepare.staleness import describe_stale
from farm.cann.prepare.state import TreeState
from farm.coordinator.build import Build
from farm.coordinator.graph import Step, Target
from farm.errors import FarmError
from farm.journal import Delivery
from farm.kernels.output_root import OutputRoot
from farm.kernels.provenance import Origin, definition_of, fingerprint_of, unconfigured_operators
from farm.kernels.steps import CompileOptions, KernelSteps, KernelTarget, kernel_files
from farm.kernels.toolkit_choice import ToolkitChoice, choose_toolkit


def submit(
    build: Build,
    plans: Sequence[tuple[Plan, Path]],
    options: CompileOptions,
    when_read: Callable[[], None] = lambda: None,
    state: TreeState | None = None,
) -> None:
    """Compiles start at once, but nothing is published until all of the input has been checked."""
    for warning in (warning for plan, _ in plans if plan.is_emptied for warning in plan.warnings):
        build.warn(warning)
    # A plan that was narrowed to nothing needs no toolkit, and only removes what was deleted.
    roots = [
        OutputRoot(path, plan, build.services.store, simulated=build.services.simulate)
        for plan, path in plans
        if plan.is_emptied and plan.deleted
    ]
    if plans := [(plan, path) for plan, path in plans if not plan.is_emptied]:
        toolkit = choose_toolkit(build.services, [plan.soc for plan, _ in plans], build.say_and_accept_input)
        roots += [add_plan(build, plan, path, toolkit, options, build.add, state) for plan, path in plans]
    when_read()
    build.accept_input()
    # One order for all builds, so that two cannot each hold a root that the other waits for.
    for root in sorted(roots, key=lambda root: root.path.resolve()):
        build.at_end(root.write_index_and_close)
        start_publishing(build, root, root.soc)


def add_plan(
    build: Build,
    plan: Plan,
    path: Path,
    toolkit: ToolkitChoice,
    options: CompileOptions,
    add: Callable[["OperatorTarget"], None],
    state: TreeState | None = None,
) -> OutputRoot:
    """Snapshots a plan's operators and hands each to `add`. The tree may change once this returns."""
    services, settings = build.services, build.settings
    state = state or TreeState(plan.tree, settings.home, settings.toolkit_env, settings.cmake_args)
    flags = with_flags(configured_flags(plan.tree), options.flags)
    root = OutputRoot(
        path,
        plan,
        services.store,
        simulated=services.simulate,
        flags=flags,
        kept=unconfigured_operators(state, path, plan),
    )
    root.check_kind()
    build.record.toolkit = toolkit.id
    build.record.outputs.append(str(path))
    for warning in plan.warnings:
        build.warn(warning)
    kernel_steps = KernelSteps(
        plan.tree, plan.soc, build.snapshot, build.settings, toolkit, options, originals=state.originals
    )
    # Idle workers take the first operators before the rest are posted, so those had better be the longest.
    build.history.load((plan.soc, operator.type) for operator in plan.operators)
    by_time = sorted(plan.operators, key=lambda operator: -build.history.of(plan.soc, operator.type).longest)
    # Before the copies are checked, so that an edit made after that check does not pass for built.
    state.files.digest_all()
    targets = []
    for operator, compiles in kernel_steps.each_operator(replace(plan, operators=by_time), state):
        targets.append(OperatorTarget(operator, compiles, kernel_steps, root, build, options))
        add(targets[-1])
    # This can wait until the compiles have started, as nothing is published yet.
    for target in targets:
        target.note_origin(state, is_current=not (options.allow_stale or kernel_steps.tolerated))
    state.files.save_memo()
    if not options.publishes_parts and (partial := [one.operator for one in targets if one.is_partial]):
        parts = (
            f"{one.type} ({len(one.kernels)} of {len(one.kernels) + one.kernels_left_out})"
            if one.kernels_left_out
            else one.type
            for one in partial
        )
        build.warn(
            f"These operators of {plan.soc} are compiled and cached, but not published, since only some of "
            f"their {'tiling keys' if options.selects_keys else 'kernels'} are selected: {', '.join(parts)}. "
            "To run such a part, name a folder with --output."
        )
    if kernel_steps.tolerated:
        build.warn(
            f"{describe_stale(kernel_steps.tolerated)}\nPreparing did not change that, "
            f"so it is built as it is. "
            f"Check how your settings prepare the tree, or delete {plan.tree.tbe} and prepare again."
        )
    return root


def start_publishing(build: Build, root: OutputRoot, scope: str) -> list[Target]:
    """Returns the targets that it adds, which remove what the plan no longer has."""
    holder = f"build {build.record.id} ({build.record.owner}, process {os.getpid()})"
    root.open(holder, lambda other: build.say(f"Waiting for {other}, which is writing to {root.path}."))
    removals: list[Target] = [
        _GoneOperator(op_type, scope, folder, root) for folder, op_type in root.gone.items()
    ]
    for target in removals:
        build.add(target)
    build.check_targets()
    return removals


class _GoneOperator(Target):
    def __init__(self, op_type: str, scope: str, folder: str, root: OutputRoot) -> None:
        super().__init__(op_type, scope, [])
        self._folder, self._root = folder, root

    def deliver(self) -> Delivery:
        self._root.remove(self._folder)
        return "removed"


class OperatorTarget(KernelTarget):
    def __init__(
        self,
        operator: Operator,
        compiles: list[Step],
        kernel_steps: KernelSteps,
        root: OutputRoot,
        build: Build,
        options: CompileOptions,
    ) -> None:
        self.is_partial, self._selects_keys = (
            bool(operator.kernels_left_out or options.selects_keys),
            options.selects_keys,
        )
        self._is_withheld = self.is_partial and not options.publishes_parts
        self._fingerprint = self._definition = ""
        self.operator, self._compiles, self._root = operator, compiles, root
        self._kernel_steps, self._build = kernel_steps, build
        self._list_step = kernel_steps.list_step(operator, compiles)
        paths = kernel_steps.user_paths(operator.script)
        steps = compiles if self._is_withheld and not options.selects_keys else [*compiles, self._list_step]
        super().__init__(operator.type, operator.soc, steps, paths)

    @property
    def files(self) -> dict[str, File]:
        """What it publishes, by path within the output root. Every step must have its result."""
        assert self._list_step.result
        soc, folder = self.operator.soc, self.operator.folder
        files = {f"{soc}/{folder}/{name}": file for name, file in kernel_files(self._compiles).items()}
        return files | {
            f"config/{soc}/{self.operator.list_name}.json": self._list_step.result.outputs[LIST_FILE]
        }

    def note_origin(self, state: TreeState, *, is_current: bool) -> None:
        self._definition = definition_of(self.operator, state)
        self._fingerprint = fingerprint_of(self.operator, state) if is_current else ""

    def originals(self) -> list[Path]:
        return self._kernel_steps.originals(self.operator)

    def check_result(self, result: Result) -> str | None:
        return (
            None
            if result.outputs or self._selects_keys
            else "it has none of the tiling keys that --tiling_key names"
        )

    def is_ready(self) -> bool:
        """Removals come first, since a new operator may take over the list of one that is gone."""
        return self._root.is_open and (not self._root.gone or self._build.over.is_set())

    def deliver(self) -> Delivery:
        if self._is_withheld:
            self._write_dumps()
            return self._what_stays()
        assert self._list_step.result
        if self._root.has_later(self.operator):
            self._build.warn(f"A later build has written to {self._root.path}, and its kernels stay.")
            return "kept_previous" if self._root.has(self.operator) else "removed"
        self._write_logs()
        self._write_dumps()
        files, list_file = kernel_files(self._compiles), self._list_step.result.outputs[LIST_FILE]
        sources = self._kernel_steps.sources_digest(self.operator)
        origin = Origin(sources, self._fingerprint, self._definition, self.is_partial)
        return "published" if self._root.publish(self.operator, files, list_file, origin) else "unchanged"

    def give_up(self) -> Delivery:
        # The build has failed already, and the summary has the diagnostics even if the logs are lost.
        with contextlib.suppress(FarmError):
            if not (self._is_withheld or self._root.has_later(self.operator)):
                self._write_logs()
        return self._what_stays()

    def _what_stays(self) -> Delivery:
        return "kept_previous" if self._root.has(self.operator) else "missing"

    def _write_dumps(self) -> None:
        dumps = kernel_files(self._compiles, WORK_FOLDER)
        self._root.restore({self._root.path / "kernel_metas" / name: f.digest for name, f in dumps.items()})

    def _write_logs(self) -> None:
        def reword(log: bytes) -> bytes:
            return self.localise(log.decode()).encode(errors="surrogateescape")

        logs = {step.name: step.record.log for step in self._compiles}
        self._root.write_logs(self.operator.folder, logs, reword)
