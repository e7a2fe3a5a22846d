"""The producer behind `farm verify`: compiles cached kernels again, and compares the bytes."""

import random
from collections.abc import Sequence
from dataclasses import replace

from farm.action import Result
from farm.cann.actions import files_in
from farm.cann.names import OUTPUT_FOLDER
from farm.cann.plan.plan import Plan
from farm.cann.prepare.state import TreeState
from farm.coordinator.build import Build
from farm.coordinator.graph import Target
from farm.errors import InputError
from farm.kernels.cache_preview import KernelPreview, preview_kernels
from farm.kernels.steps import CompileOptions
from farm.kernels.toolkit_choice import choose_toolkit
from farm.system.text import listed


def verify(
    build: Build, plans: Sequence[Plan], options: CompileOptions, state: TreeState, sample: int | None
) -> None:
    toolkit = choose_toolkit(build.services, [plan.soc for plan in plans], build.say)
    build.describe(toolkits=[toolkit.id_for(plan.soc) for plan in plans])
    kernels = preview_kernels(build.services, build.snapshot, plans, toolkit, options, state)
    cached = [(kernel, kernel.result) for kernel in kernels if kernel.result]
    if not cached:
        raise InputError(
            "None of these kernels is in the cache, so there is nothing to verify. Build them first."
        )
    workers = build.services.board.workers() if build.services.is_remote else []
    for kernel, result in random.sample(cached, min(sample or len(cached), len(cached))):
        able = {worker.name for worker in workers if kernel.step.needs.met_by(worker) and not worker.paused}
        for avoided in _workers_to_avoid(result.makers - {""}, able):
            build.add(_Recompile(kernel, result, avoided))


def _workers_to_avoid(makers: set[str], able: set[str]) -> list[set[str]]:
    """For each compile. If every worker has had a part in it, two compile it, since one may be faulty."""
    if len(able) < 2 or able - makers:
        return [makers]
    return [makers - {chosen} for chosen in random.sample(sorted(able), 2)]


class _Recompile(Target):
    def __init__(self, kernel: KernelPreview, cached: Result, avoided: set[str]) -> None:
        elsewhere = kernel.step.needs.model_copy(update={"avoid": tuple(sorted(avoided))})
        step = replace(kernel.step, needs=elsewhere, cache="off")
        super().__init__(kernel.target.name, kernel.target.scope, [step])
        self._cached, self._original = cached, kernel.target

    def localise(self, text: str) -> str:
        return self._original.localise(text)

    def check_result(self, result: Result) -> str | None:
        old, new = (files_in(OUTPUT_FOLDER, one.outputs) for one in (self._cached, result))
        differing = sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name))
        if not differing:
            return None
        then, now = (listed(sorted(one.makers - {""})) for one in (self._cached, result))
        hosts = f"on {then} then, and on {now} now"
        return f"not reproducible: {', '.join(differing)} came out differently {hosts}"
