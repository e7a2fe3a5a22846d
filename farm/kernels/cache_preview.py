"""What a build would find in the cache, learned without running one."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from farm.action import Action, Result
from farm.cann.plan.plan import Plan
from farm.coordinator.graph import Step
from farm.coordinator.miss_reasons import MissReasons
from farm.kernels.steps import CompileOptions, KernelSteps, KernelTarget
from farm.kernels.toolkit_choice import ToolkitChoice
from farm.services import Services
from farm.store.history import History
from farm.store.snapshot import Snapshot


@dataclass(frozen=True)
class KernelPreview:
    """One kernel, and either its cached result or the reason why it has none."""

    target: KernelTarget
    step: Step
    action: Action
    result: Result | None
    reason: str
    # How long it, or else its operator's other kernels, took before.
    seconds: float | None


def preview_kernels(
    services: Services,
    snapshot: Snapshot,
    plans: Sequence[Plan],
    toolkit: ToolkitChoice,
    options: CompileOptions,
) -> list[KernelPreview]:
    history = History(services.store, simulated=services.simulate)
    miss_reasons = MissReasons(snapshot, services.store)
    found = []
    for plan in plans:
        kernel_steps = KernelSteps(plan.tree, plan.soc, snapshot, services.settings, toolkit, options)
        history.load((plan.soc, operator.type) for operator in plan.operators)
        for operator, steps in kernel_steps.each_operator(plan):
            target = KernelTarget(operator.type, plan.soc, steps, kernel_steps)
            runs = history.of(plan.soc, operator.type).runs
            typical = fmean(run.seconds for run in runs.values()) if runs else None
            actions = [step.action() for step in steps]
            for step, action, result in zip(steps, actions, services.store.look_up(actions), strict=True):
                last = runs.get(step.name)
                reason = "" if result else miss_reasons.reason(action, last, target.name_input)
                found.append(
                    KernelPreview(target, step, action, result, reason, last.seconds if last else typical)
                )
    return found


def expected_seconds(kernels: Sequence[KernelPreview], slots: int) -> float | None:
    """For compiling the misses. A kernel with no history counts as an average one. None if all are so."""
    known = [kernel.seconds for kernel in kernels if kernel.seconds is not None]
    misses = [kernel.seconds for kernel in kernels if not kernel.result]
    if not misses or not known:
        return None if misses else 0
    average = fmean(known)
    times = [average if seconds is None else seconds for seconds in misses]
    return round(max(sum(times) / slots, *times), 1)
