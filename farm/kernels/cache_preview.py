"""What a build would find in the cache, learned without running one."""

from collections.abc import Sequence
from dataclasses import dataclass

from farm.action import Action, Result
from farm.cann.plan.plan import Plan
from farm.coordinator.graph import Step
from farm.coordinator.miss_reasons import Miss, MissReasons
from farm.kernels.steps import CompileOptions, KernelSteps, KernelTarget
from farm.kernels.toolkit_choice import ToolkitChoice
from farm.services import Services
from farm.store.history import Duration, History, mean_duration, seconds_on
from farm.store.snapshot import Snapshot


@dataclass(frozen=True)
class KernelPreview:
    """One kernel, and either its cached result or the reason why it has none."""

    target: KernelTarget
    step: Step
    action: Action
    result: Result | None
    reason: str
    only_library_changed: bool
    rest_of_reason: tuple[str, ...]
    # How long it, or else its operator's other kernels, took before. And how many keys it had, if known.
    duration: Duration | None
    tiling_keys: int | None


def preview_kernels(
    services: Services,
    snapshot: Snapshot,
    plans: Sequence[Plan],
    toolkit: ToolkitChoice,
    options: CompileOptions,
) -> list[KernelPreview]:
    history = History(services.caches, simulated=services.simulate)
    miss_reasons = MissReasons(snapshot, services.caches)
    found, mode = [], services.settings.tiling_keys
    for plan in plans:
        kernel_steps = KernelSteps(plan.tree, plan.soc, snapshot, services.settings, toolkit, options)
        history.load((plan.soc, operator.type) for operator in plan.operators)
        for operator, steps in kernel_steps.each_operator(plan):
            target = KernelTarget(operator.type, plan.soc, steps, kernel_steps.user_paths(operator.script))
            past = history.of(plan.soc, operator.type)
            typical = past.typical_duration(mode)
            actions = [step.action() for step in steps]
            results = [hit.result if hit else None for hit in services.caches.look_up(actions, copy=False)]
            miss_reasons.load(past.runs.get(s.name) for s, one in zip(steps, results, strict=True) if not one)
            for step, action, result in zip(steps, actions, results, strict=True):
                last, keys = past.runs.get(step.name), past.keys.get(step.name)
                miss = Miss("") if result else miss_reasons.miss(action, last, target.name_input)
                duration = (
                    past.duration(step.name, mode, keys_are_cached=miss.only_watched) if last else typical
                )
                found.append(
                    KernelPreview(target, step, action, result, *miss, duration, keys.total if keys else None)
                )
    return found


def expected_seconds(kernels: Sequence[KernelPreview], slots: int) -> float | None:
    """For compiling the misses. A kernel with no history counts as an average one. None if all are so."""
    known = [kernel.duration for kernel in kernels if kernel.duration]
    misses = [kernel.duration for kernel in kernels if not kernel.result]
    if not misses or not known:
        return None if misses else 0
    average = mean_duration(known)
    return seconds_on(slots, [duration or average for duration in misses])
