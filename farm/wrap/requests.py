"""Turns the kernels that a wrapped command asks for, or is expected to, into steps: each action once."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import groupby
from pathlib import Path

from farm.cann.inputs.tiling_library import SearchPaths
from farm.cann.plan.command_lists import COMPILE_COMMANDS, read_invocations
from farm.cann.plan.invocation import Invocation
from farm.cann.plan.plan import Kernel
from farm.cann.prepare.originals import Originals
from farm.cann.tree import Tree
from farm.coordinator.build import Build, BuildOver
from farm.coordinator.graph import Step, Target
from farm.errors import FarmError, InputError
from farm.journal import UNFINISHED, UNSUCCESSFUL
from farm.kernels.steps import CompileOptions, KernelSteps, KernelTarget
from farm.kernels.toolkit_choice import ToolkitChoice
from farm.system.files import Stamp, stamp

LOOK_UP_SECONDS = 0.25


class KernelRequests:
    """A step is found by its action, so a prefetched one serves only a caller that wants the very same."""

    def __init__(self, build: Build) -> None:
        self._build = build
        self._steps: dict[str, Step] = {}
        self._lock = threading.Lock()
        build.at_end(self._ignore_unrequested_failures)

    def place(
        self, kernel_steps: KernelSteps, call: Invocation, kernels: Sequence[Kernel], *, urgent: bool
    ) -> list[Step]:
        drafts = {step.action().key: step for step in kernel_steps.compiles(call.script, kernels)}
        with self._lock:
            new = [step for key, step in drafts.items() if self._steps.setdefault(key, step) is step]
            steps = [self._steps[key] for key in drafts]
            if urgent:
                self._build.hurry(steps)
            for step in new:
                # In a shard, a kernel that a caller waits for could not go ahead of the others.
                step.shard = None
            if new:
                self._build.add(KernelTarget(call.op_type, call.soc, new, kernel_steps))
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

    def _ignore_unrequested_failures(self) -> list[str]:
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


class Scans:
    """Looks at a tree afresh for each call, since a long command can change it at any time."""

    def __init__(self, build: Build, toolkit: ToolkitChoice, options: CompileOptions) -> None:
        self._settings, self._toolkit, self._options = build.settings, toolkit, options
        self._snapshot = build.snapshot
        self._snapshot.trusts_stamps = True
        # These only word logs, and finding them takes a walk over the whole tree.
        self._originals = cache(Originals)

    def fresh(self, tree: Tree, soc: str, variables: SearchPaths) -> KernelSteps:
        """Every include is resolved anew, so a header that now hides another is noticed too."""
        kernel_steps = self._kernel_steps(tree, soc, variables)
        if not (kernel_steps.library.watched and kernel_steps.library.env.keys() - {"LD_LIBRARY_PATH"}):
            # With no library at all, the compiler would silently build wrong kernels.
            kernel_steps = self._kernel_steps(tree, soc, None)
        kernel_steps.originals = self._originals(tree)
        return kernel_steps

    def _kernel_steps(self, tree: Tree, soc: str, variables: SearchPaths | None) -> KernelSteps:
        return KernelSteps(tree, soc, self._snapshot, self._settings, self._toolkit, self._options, variables)


def tiling_variables(variables: Mapping[str, str], cwd: Path) -> SearchPaths:
    """A caller's, with each folder absolute. The compiler does not split ASCEND_OPP_PATH."""
    paths = {
        name: variables.get(name, "").split(":") for name in ("ASCEND_CUSTOM_OPP_PATH", "LD_LIBRARY_PATH")
    }
    paths["ASCEND_OPP_PATH"] = [variables.get("ASCEND_OPP_PATH", "")]
    return {name: [cwd / folder for folder in folders if folder] for name, folders in paths.items()}


class Prefetcher:
    """Queues all of an output root's command list, so that a caller's `make -j` does not cap the farm."""

    def __init__(self, scans: Scans, requests: KernelRequests) -> None:
        self._scans, self._requests = scans, requests
        self._read: dict[Path, Stamp] = {}
        self._reading: set[Path] = set()
        self._lock = threading.Lock()

    def follow(self, call: Invocation, tree: Tree, variables: SearchPaths) -> None:
        """Starts on the list of the call's root, if it is new or was written again."""
        path = call.output.parent.parent / "opc_cmd" / COMPILE_COMMANDS
        current = stamp(str(path))
        with self._lock:
            if current is None or current == self._read.get(path) or path in self._reading:
                return
            self._read[path] = current
            self._reading.add(path)
        arguments = path, tree, call.soc, variables
        threading.Thread(target=self._queue, args=arguments, name="prefetch", daemon=True).start()

    def _queue(self, path: Path, tree: Tree, soc: str, variables: SearchPaths) -> None:
        """Whatever is wrong here is told to the caller that asks for it, if one does."""
        with suppress(FarmError, OSError, BuildOver):
            kernel_steps = self._scans.fresh(tree, soc, variables)
            listed = (call for call in read_invocations(path) if call.soc == soc)
            for _, group in groupby(listed, key=lambda call: call.script):
                calls = list(group)
                kernels = [kernel for call in calls for kernel in call.kernels]
                with suppress(InputError):
                    self._requests.place(kernel_steps, calls[0], kernels, urgent=False)
        self._reading.remove(path)
