"""Turns the kernels that a wrapped command asks for, or is expected to, into steps: each action once."""

import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from farm.cann.inputs.caller import Caller
from farm.cann.plan.invocation import Invocation
from farm.cann.plan.plan import Kernel
from farm.cann.prepare.originals import Originals
from farm.cann.tree import Tree
from farm.coordinator.build import Build, BuildOver
from farm.coordinator.graph import Step, Target
from farm.journal import UNFINISHED
from farm.kernels.steps import CompileOptions, KernelSteps, KernelTarget
from farm.kernels.toolkit_choice import ToolkitChoice

LOOK_UP_SECONDS = 0.25
NOT_ASKED_FOR = "no call asked for it"
_MISSING_MODULE = re.compile(r"No module named '([\w.]+)'")


class Request(NamedTuple):
    """A call that the farm can serve."""

    program: str
    invocation: Invocation
    caller: Caller
    tree: Tree | None
    toolkit: ToolkitChoice


class KernelRequests:
    """A step is found by its action, so a guess serves only a caller that wants the very same."""

    def __init__(self, build: Build, options: CompileOptions, scope: str) -> None:
        self._build, self._options, self._scope = build, options, scope
        build.snapshot.trusts_stamps = True
        self._steps: dict[str, Step] = {}
        self._ever_placed: list[Step] = []
        self._is_closed, self._lock = False, threading.Lock()
        # These only word logs, and finding them takes a walk over the whole tree.
        self._originals = cache(Originals)

    @property
    def is_closed(self) -> bool:
        return self._is_closed or self._build.over.is_set()

    def close(self) -> list[Step]:
        """No further step is placed. Returns all that were."""
        with self._lock:
            self._is_closed = True
            return self._ever_placed

    def fresh_scan(self, request: Request) -> KernelSteps:
        """A long command can change anything, so a header that now hides another is noticed too."""
        build, tree, soc = self._build, request.tree, request.invocation.soc
        options = replace(self._options, compiler=request.program)
        originals = self._originals(tree) if tree else None
        return KernelSteps(
            tree, soc, build.snapshot, build.settings, request.toolkit, options, request.caller, originals
        )

    def place(
        self, scan: KernelSteps, invocation: Invocation, kernels: Sequence[Kernel], *, is_guess: bool
    ) -> list[Step]:
        """A caller gets a new attempt at whatever has failed before. A guess does not."""
        drafts = {step.action().key: step for step in scan.compiles(invocation.script, kernels)}
        with self._lock:
            if self.is_closed:
                raise BuildOver
            # In a shard, a kernel that a caller waits for could not go ahead of the others.
            new = {
                key: replace(step, shard=None)
                for key, step in drafts.items()
                if key not in self._steps or (not is_guess and has_failed(self._steps[key]))
            }
            self._steps |= new
            steps = [self._steps[key] for key in drafts]
            if not is_guess:
                self._build.hurry(steps)
            if new:
                paths = scan.user_paths(invocation.script)
                target = _CallTarget(invocation.op_type, invocation.soc, list(new.values()), paths)
                target.scope = self._scope or invocation.soc
                self._ever_placed += target.steps
                self._build.add(target)
        return steps

    def forget(self, steps: Sequence[Step]) -> None:
        """Whoever asks for these next gets a new attempt."""
        with self._lock:
            for step in steps:
                if self._steps.get(key := step.action().key) is step:
                    del self._steps[key]

    def wait(self, steps: Sequence[Step], is_caller_gone: Callable[[], bool]) -> bool:
        """Whether the steps have all ended."""
        self._build.add(waiter := _Waiter(steps))
        while not waiter.woken.wait(LOOK_UP_SECONDS):
            if self._build.over.is_set():
                raise BuildOver
            if is_caller_gone():
                return False
        return True


def has_ended(step: Step) -> bool:
    return step.is_added and step.record.state not in UNFINISHED


def has_failed(step: Step) -> bool:
    return has_ended(step) and step.result is None


class _CallTarget(KernelTarget):
    def excuse(self, step: Step) -> str | None:
        if not step.urgent:
            return NOT_ASKED_FOR
        # Under pip, the caller's Python has packages of its own.
        missing = _MISSING_MODULE.search(step.record.diagnostics)
        return missing and f"The Python of {step.record.worker} has no module {missing[1]}. Install it there."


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
