"""What a build would find in the cache, learned without running one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from farm.action import Action, Result
from farm.cann.plan.plan import Operator, Plan
from farm.cann.prepare.staleness import Staleness
from farm.cann.prepare.state import TreeState
from farm.coordinator.graph import Step
from farm.coordinator.miss_reasons import Miss, MissReasons
from farm.kernels.steps import CompileOptions, KernelSteps, KernelTarget
from farm.kernels.toolkit_choice import ToolkitChoice
from farm.services import Services
from farm.store.caches import Caches, Hit
from farm.store.history import Duration, History, mean_duration, seconds_on
from farm.store.reader import Query
from farm.store.snapshot import Snapshot


@dataclass(frozen=True)
class KernelPreview:
    """One kernel, and either its cached result or the reason why it has none."""

    target: KernelTarget
    step: Step
    # None until the tree is prepared.
    action: Action | None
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
    state: TreeState,
    *,
    will_prepare: bool = False,
) -> list[KernelPreview]:
    """If a build `will_prepare` the tree, a stale file is no error, but the reason for a miss."""
    history = History(services.caches, simulated=services.simulate)
    miss_reasons = MissReasons(snapshot, services.caches, services.settings.share_holder)
    found, mode = list[KernelPreview](), services.settings.tiling_keys
    for plan in (plan for plan in plans if plan.operators):
        kernel_steps = KernelSteps(plan.tree, plan.soc, snapshot, services.settings, toolkit, options)
        history.load((plan.soc, operator.type) for operator in plan.operators)
        operators = list(_operators(kernel_steps, plan, state, will_prepare=will_prepare))
        actions_of = {
            one.type: [s.action() for s in steps] for one, steps, outdated in operators if not outdated
        }
        looked_up = _look_up(services.caches, actions_of)
        for operator, steps, outdated in operators:
            target = KernelTarget(operator.type, plan.soc, steps, kernel_steps.user_paths(operator.script))
            past = history.of(plan.soc, operator.type)
            typical = past.typical_duration(mode)
            if outdated:
                unknown = Miss(outdated.replace(f"{plan.tree.root}/", "").removesuffix("."))
                found += (KernelPreview(target, step, None, None, *unknown, typical, None) for step in steps)
                continue
            actions = actions_of[operator.type]
            results = [hit.result if hit else None for hit in looked_up[operator.type]]
            miss_reasons.load((past, s.name) for s, one in zip(steps, results, strict=True) if not one)
            for step, action, result in zip(steps, actions, results, strict=True):
                last, keys = past.runs.get(step.name), past.keys.get(step.name)
                miss = Miss("") if result else miss_reasons.miss(action, past, step.name, target.name_input)
                duration = (
                    past.duration(step.name, mode, keys_are_cached=miss.only_watched) if last else typical
                )
                found.append(
                    KernelPreview(target, step, action, result, *miss, duration, keys.total if keys else None)
                )
    return found


def _look_up(caches: Caches, actions_of: Mapping[str, list[Action]]) -> dict[str, list[Hit | None]]:
    """All operators at once, so that the requests to a bucket overlap."""
    evictions = caches.evictions.current()
    queries = [Query.of(action, evictions) for actions in actions_of.values() for action in actions]
    hits = iter(caches.look_up(queries, copy=False))
    return {operator: list(islice(hits, len(actions))) for operator, actions in actions_of.items()}


def _operators(
    kernel_steps: KernelSteps, plan: Plan, state: TreeState, *, will_prepare: bool
) -> Iterator[tuple[Operator, list[Step], str]]:
    """Each with its steps, and with the first thing that preparing will change for it."""
    if not will_prepare:
        yield from ((operator, steps, "") for operator, steps in kernel_steps.each_operator(plan, state))
        return
    staleness = Staleness(state)
    of_all = next(staleness.of_plan(plan), None)
    for operator in plan.operators:
        _, steps, stale, _ = kernel_steps.checked(operator, staleness)
        first = next(iter(stale), of_all)
        yield operator, steps, first.message if first else ""


def expected_seconds(kernels: Sequence[KernelPreview], slots: int) -> float | None:
    """For compiling the misses. A kernel with no history counts as an average one. None if all are so."""
    known = [kernel.duration for kernel in kernels if kernel.duration]
    misses = [kernel.duration for kernel in kernels if not kernel.result]
    if not misses or not known:
        return None if misses else 0
    average = mean_duration(known)
    return seconds_on(slots, [duration or average for duration in misses])
