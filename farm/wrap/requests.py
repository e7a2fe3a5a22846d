"""The kernels that a wrapped command has asked for or is expected to, each action once."""

import threading
from collections.abc import Callable, Sequence

from farm.cann.plan.invocation import Invocation
from farm.cann.plan.plan import Kernel
from farm.coordinator.build import Build, BuildOver
from farm.coordinator.steps import Step, Target
from farm.journal import UNFINISHED, UNSUCCESSFUL
from farm.kernels.steps import KernelSteps, KernelTarget

LOOK_UP_SECONDS = 0.25


class Orders:
    """A step is found by its action, so a prefetched one serves only a caller that wants the very same."""

    def __init__(self, build: Build) -> None:
        self._build = build
        self._steps: dict[str, Step] = {}
        self._lock = threading.Lock()
        build.at_end(self._excuse_the_unasked)

    def place(
        self, maker: KernelSteps, call: Invocation, kernels: Sequence[Kernel], *, urgent: bool
    ) -> list[Step]:
        drafts = {step.action().key: step for step in maker.compiles(call.script, kernels)}
        with self._lock:
            new = [step for key, step in drafts.items() if self._steps.setdefault(key, step) is step]
            steps = [self._steps[key] for key in drafts]
            if urgent:
                self._build.hurry(steps)
            for step in new:
                # In a shard, a kernel that a caller waits for could not go ahead of the others.
                step.shard = None
            if new:
                self._build.add(KernelTarget(call.op_type, call.soc, new, maker))
        return steps

    def forget(self, steps: Sequence[Step]) -> None:
        """Whoever asks for these next gets a new attempt."""
        with self._lock:
            for step in steps:
                if self._steps.get(key := step.action().key) is step:
                    del self._steps[key]

    def wait(self, steps: Sequence[Step], is_in_vain: Callable[[], bool]) -> bool:
        """Whether the steps have all ended."""
        self._build.add(waiter := _Waiter(steps))
        while not waiter.woken.wait(LOOK_UP_SECONDS):
            if self._build.over.is_set():
                raise BuildOver
            if is_in_vain():
                return False
        return True

    def _excuse_the_unasked(self) -> list[str]:
        with self._lock:
            for step in self._steps.values():
                if not step.urgent and hasattr(step, "record") and step.record.state in UNSUCCESSFUL:
                    step.record.state, step.record.message = "not_run", "no call asked for it"
        return []


class _Waiter(Target):
    """Has no steps of its own, as other calls may wait for the same ones."""

    def __init__(self, awaited: Sequence[Step]) -> None:
        super().__init__("", "", ())
        self.woken = threading.Event()
        self._awaited = awaited

    def is_ready(self) -> bool:
        return not any(step.record.state in UNFINISHED for step in self._awaited)

    def deliver(self) -> None:
        self.woken.set()
