"""The producer behind `farm submit`: each operator of a plan becomes a target in an output root."""

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from farm.action import Result
from farm.cann.compiler.debug_flags import configured_flags, with_flags
from farm.cann.names import LIST_FILE, WORK_FOLDER
from farm.cann.plan.plan import Operator, Plan
from farm.cann.prepare.staleness import describe_stale
from farm.cann.prepare.state import TreeState
from farm.coordinator.build import Build
from farm.coordinator.graph import Publishing, Step, Target
from farm.errors import FarmError, InputError
from farm.journal import Delivery
from farm.kernels.provenance import definition_of, fingerprint_of, noted_flags, unconfigured_operators
from farm.kernels.steps import CompileOptions, KernelSteps, KernelTarget, kernel_files
from farm.kernels.toolkit_choice import ToolkitChoice, choose_toolkit
from farm.publish.locks import publishing_in, take_all
from farm.publish.manifest import OperatorOrigin
from farm.publish.output_root import OutputRoot
from farm.toolkits import toolkit_script


def submit(
    build: Build,
    plans: Sequence[tuple[Plan, Path]],
    options: CompileOptions,
    when_read: Callable[[], None] = lambda: None,
    state: TreeState | None = None,
) -> None:
    """Compiles start at once, but nothing is published until all of the input has been checked."""
    if plans:
        is_partial = any(one.kernels_left_out for plan, _ in plans for one in plan.operators)
        has_flags = with_flags(configured_flags(plans[0][0].tree), options.flags)
        build.usage.note_tree(
            plans[0][0].tree.root, is_comparable=not (is_partial or has_flags or options.allow_stale)
        )
    for warning in (warning for plan, _ in plans if plan.is_emptied for warning in plan.warnings):
        build.warn(warning)
    # A plan that was narrowed to nothing needs no toolkit, and only removes what was deleted.
    roots = [
        OutputRoot(path, plan, build.services.store, simulated=build.services.simulate)
        for plan, path in plans
        if plan.is_emptied and plan.deleted
    ]
    if building := [(plan, path) for plan, path in plans if not plan.is_emptied]:
        toolkit = choose_toolkit(
            build.services, [plan.soc for plan, _ in building], build.say_and_accept_input
        )
        roots += [add_plan(build, plan, path, toolkit, options, build.add, state) for plan, path in building]
    if roots and any(_is_in(root.path, tree := plans[0][0].tree.root) for root in roots):
        build.at_end(publishing_in(tree).close)
    when_read()
    build.accept_input()
    lock_roots(build, roots)
    for root in roots:
        build.check_at_end(root.check)
        start_publishing(build, root, root.soc)


def _is_in(root: Path, tree: Path) -> bool:
    return root.is_relative_to(tree) or root.resolve().is_relative_to(tree.resolve())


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
    state = state or TreeState(plan.tree, settings.home, toolkit_script(settings), settings.cmake_args)
    flags = with_flags(configured_flags(plan.tree), options.flags)
    root = OutputRoot(
        path,
        plan,
        services.store,
        simulated=services.simulate,
        toolkit=toolkit.id_for(plan.soc),
        flags=noted_flags(flags),
        kept=unconfigured_operators(state, path, plan),
    )
    root.refuse_misuse(
        one for one in plan.operators if options.publishes_parts or not _is_partial(one, options)
    )
    build.describe(toolkits=[toolkit.id_for(plan.soc)])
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
    build.describe(outputs=[str(path)])
    if not options.publishes_parts and (withheld := [one.operator for one in targets if one.is_partial]):
        parts = (
            f"{one.type} ({len(one.kernels)} of {len(one.kernels) + one.kernels_left_out})"
            if one.kernels_left_out
            else one.type
            for one in withheld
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


def lock_roots(build: Build, roots: Sequence[OutputRoot]) -> contextlib.ExitStack:
    """Locks the roots until the build ends, or until what this returns is closed."""
    holder = f"build {build.record.id} ({build.record.owner}, process {os.getpid()})"
    locks = take_all([partial(root.folder.try_lock, holder, build.say) for root in roots], build.say)
    build.at_end(locks.close)
    return locks


def write_index(build: Build, root: OutputRoot) -> None:
    """Writes the index, and warns of its faults and of kernels that should not be shipped."""
    index = root.write_index()
    own = {entry.operator.type for entry in root.folder.made.values() if entry.operator}
    faults = [(operator, text) for operator, text in index.faults if operator in own]
    build.describe(not_in_index=[f"{operator} ({root.soc})" for operator, _ in faults])
    for text in (*index.warnings, *(text for _, text in faults)):
        build.warn(text)
    for text in root.shipping_warnings():
        build.warn(f"{root.path}: {text}")


def start_publishing(build: Build, root: OutputRoot, scope: str) -> list[Target]:
    """Returns the targets that it adds, which remove what the plan no longer has."""
    build.at_end(lambda: write_index(build, root) if root.lacks_index else None)
    root.open()
    removals: list[Target] = [
        _GoneOperator(op_type, scope, folder, root) for folder, op_type in root.gone.items()
    ]
    for target in removals:
        build.add(target)
    build.wake_loop()
    return removals


class _GoneOperator(Target):
    def __init__(self, op_type: str, scope: str, folder: str, root: OutputRoot) -> None:
        super().__init__(op_type, scope, [])
        self._folder, self._root = folder, root

    def deliver(self) -> Publishing:
        return self._remove

    def _remove(self) -> Delivery:
        self._root.remove(self._folder)
        return "removed"


def _is_partial(operator: Operator, options: CompileOptions) -> bool:
    return bool(operator.kernels_left_out or options.selects_keys)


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
        self.is_partial, self._selects_keys = _is_partial(operator, options), options.selects_keys
        self._is_withheld = self.is_partial and not options.publishes_parts
        self._origin: OperatorOrigin | None = None
        self.operator, self._compiles, self._root = operator, compiles, root
        self._kernel_steps, self._build = kernel_steps, build
        self._list_step = kernel_steps.list_step(operator, compiles)
        paths = kernel_steps.user_paths(operator.script)
        steps = compiles if self._is_withheld and not options.selects_keys else [*compiles, self._list_step]
        super().__init__(operator.type, operator.soc, steps, paths)

    def note_origin(self, state: TreeState, *, is_current: bool) -> None:
        operator = self.operator
        with contextlib.suppress(InputError):
            self._origin = OperatorOrigin(
                type=operator.type,
                list_name=operator.list_name,
                sources=self._kernel_steps.sources_digest(operator),
                fingerprint=fingerprint_of(operator, state) if is_current else "",
                definition=definition_of(operator, state),
                is_partial=self.is_partial,
            )

    def check_result(self, result: Result) -> str | None:
        return (
            None
            if result.outputs or self._selects_keys
            else "it has none of the tiling keys that --tiling_key names"
        )

    def is_ready(self) -> bool:
        """Removals come first, since a new operator may take over the list of one that is gone."""
        return self._root.is_open and (not self._root.gone or self._build.over.is_set())

    def deliver(self) -> Publishing:
        root, operator, origin, listed = self._root, self.operator, self._origin, self._list_step.result
        files, dumps, logs = (
            kernel_files(self._compiles),
            kernel_files(self._compiles, WORK_FOLDER),
            self._logs(),
        )
        actions = {step.name: step.result.action for step in self.steps if step.result}

        def publish() -> Delivery:
            if self._is_withheld:
                root.write_dumps(operator.folder, dumps)
                return self._what_stays()
            assert listed and origin
            if not root.has_later(operator):
                root.write_logs(operator.folder, logs, self._reword)
                root.write_dumps(operator.folder, dumps)
            return root.publish(operator, files, listed.outputs[LIST_FILE], origin, actions)

        return publish

    def give_up(self) -> Publishing:
        # If it was built but the build ended first, the old logs belong to the kernels that stay.
        logs = None if self._is_withheld or all(step.result for step in self.steps) else self._logs()

        def keep_logs() -> Delivery:
            # The build has failed already, and the summary has the diagnostics even if the logs are lost.
            with contextlib.suppress(FarmError):
                if logs and not self._root.has_later(self.operator):
                    self._root.write_logs(self.operator.folder, logs, self._reword)
            return self._what_stays()

        return keep_logs

    def _what_stays(self) -> Delivery:
        return "kept_previous" if self._root.has(self.operator) else "missing"

    def _logs(self) -> dict[str, str | None]:
        return {step.name: step.record.log for step in self._compiles}

    def _reword(self, log: bytes) -> bytes:
        return self.localise(log.decode()).encode(errors="surrogateescape")
