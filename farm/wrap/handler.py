"""Answers a call of asc_opc: from the farm if it can be, else by passing it to the real compiler."""

import os
import shutil
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from farm.cann.inputs.tiling_library import SearchPaths
from farm.cann.plan.invocation import Invocation, NotUnderstood, parse_invocation
from farm.cann.tree import Tree, find_tree
from farm.coordinator.build import Build, BuildOver
from farm.coordinator.graph import Step
from farm.errors import Crash, FarmError, InputError
from farm.kernels.steps import CompileOptions
from farm.kernels.toolkit_choice import choose_toolkit
from farm.report.summary import failure_text
from farm.services import NO_COMPILER
from farm.store.store import MissingBlob
from farm.system.crashes import as_farm_error
from farm.system.logging import redact
from farm.system.text import counted
from farm.wrap.delivery import OutputWriter
from farm.wrap.requests import KernelRequests, Prefetcher, Scans, tiling_variables
from farm.wrap.server import Call, Reply

NO_OWN_COMPILER = (
    "asc_opc is not on the PATH of farm wrap itself, whatever the command sources later. Source the CANN "
    "toolkit's set_env.sh before farm wrap, or name it with FARM_TOOLKIT_ENV."
)
# The build's last deliveries and its journal come between its end and its verdict.
CONCLUSION_SECONDS = 30
MAX_REASONS = 8
NO_CALL = (
    "warning: No call of asc_opc reached the farm. If the command compiled kernels, it ran the compiler by "
    "its full path, or put the toolkit first on PATH again."
)


class CallHandler:
    def __init__(self, build: Build, options: CompileOptions) -> None:
        self.calls = CallCounts()
        # Why calls failed that have no failed step to show for it.
        self.refusals: list[str] = []
        self.crash: Crash | None = None
        self.concluded = threading.Event()
        self._build, self._options = build, options
        self._requests, self._writer = KernelRequests(build), OutputWriter(build.services.store)
        self._own_compiler = shutil.which("asc_opc")
        self._scanners: tuple[Scans, Prefetcher] | FarmError | None = None
        # Scans are all computation, so they gain nothing from running side by side.
        self._scanning = threading.Lock()
        if not (self._own_compiler or build.settings.toolkit_env or build.services.is_remote):
            build.warn(NO_OWN_COMPILER)

    def answer(self, call: Call) -> Reply:
        try:
            return self._serve(call, parse_invocation(call.args, call.cwd))
        except NotUnderstood as why:
            if call.compiler:
                self.calls.passed_on.append(str(why))
                return Reply(None)
            return self._refuse(f"{why} Only the real asc_opc can take this call, and none is on PATH.")
        except Exception as error:
            return self._refuse(redact(str(self.note_error(error))))

    def note_error(self, error: BaseException) -> FarmError:
        """A bug in any thread ends the build in error once the command has ended."""
        if isinstance(reason := as_farm_error(error), Crash):
            self.crash = reason
        return reason

    def _refuse(self, reason: str) -> Reply:
        self.calls.failed.append(reason)
        self.refusals.append(reason)
        return Reply(1, err=f"asc_opc: error: {reason}\n")

    def _serve(self, call: Call, invocation: Invocation) -> Reply:
        tree = self._admit(call, invocation)
        try:
            try:
                return self._build_kernels(call, invocation, tree)
            except MissingBlob:
                return self._build_kernels(call, invocation, tree)
        except NotUnderstood:
            raise
        except (FarmError, BuildOver) as error:
            self._writer.remove_old(invocation)
            raise error if isinstance(error, FarmError) else self._reason_build_ended() from None

    def _admit(self, call: Call, invocation: Invocation) -> Tree:
        """Raises NotUnderstood if the farm would not build what the caller's own compiler does."""
        settings, services = self._build.settings, self._build.services
        if call.variables.get("BUILD_KERNEL_SRC"):
            raise NotUnderstood("The caller sets BUILD_KERNEL_SRC.")
        if not settings.toolkit_env and call.variables.get("ASCENDC_COV") != os.environ.get("ASCENDC_COV"):
            raise NotUnderstood("The caller's ASCENDC_COV is not that of farm wrap. Set it before farm wrap.")
        compilers = {os.path.realpath(path) for path in (call.compiler, self._own_compiler) if path}
        if len(compilers) > 1 and not (settings.toolkit or settings.toolkit_env):
            raise NotUnderstood(f"The caller uses {call.compiler}, but farm wrap {self._own_compiler}.")
        try:
            tree = find_tree(invocation.script.parent, settings.profile)
        except InputError:
            raise NotUnderstood(f"{invocation.script.parent} is in no configured operator tree.") from None
        if invocation.soc not in services.socs:
            if services.embedded:
                raise NotUnderstood(f"The local worker started without the SOC {invocation.soc}.")
            services.socs.append(invocation.soc)
        return tree

    def _build_kernels(self, call: Call, invocation: Invocation, tree: Tree) -> Reply:
        steps = self._request(invocation, tree, tiling_variables(call.variables, call.cwd))
        # Before the wait, so that nothing old is left even if the caller or this process is killed.
        self._writer.remove_old(invocation, spared=steps)
        if not self._requests.wait(steps, call.is_gone):
            raise FarmError("The caller was killed before its kernels were ready.")
        failures = [step for step in steps if not step.result]
        self._requests.forget(failures)
        try:
            log = "".join(self._writer.deliver(invocation, step) for step in steps)
        except MissingBlob:
            self._requests.forget(steps)
            raise
        if not failures:
            self.calls.served.append(invocation.op_type)
            return Reply(0, out=log)
        self.calls.failed.append(f"A kernel of {invocation.op_type} was not built.")
        reports = (f"{failure_text(self._build.record.id, [step.record])}\n" for step in failures)
        return Reply(1, out=log, err="".join(reports))

    def _request(self, invocation: Invocation, tree: Tree, variables: SearchPaths) -> list[Step]:
        with self._scanning:
            if self._build.over.is_set():
                raise BuildOver
            scans, prefetcher = self._start_scanners(invocation.soc)
            kernel_steps = scans.fresh(tree, invocation.soc, variables)
            try:
                steps = self._requests.place(kernel_steps, invocation, invocation.kernels, urgent=True)
            except InputError as error:
                # The sources cannot travel, or are incomplete: the compiler copes, or says why not.
                raise NotUnderstood(str(error)) from None
        prefetcher.follow(invocation, tree, variables)
        return steps

    def _start_scanners(self, soc: str) -> tuple[Scans, Prefetcher]:
        """The first call chooses the toolkit. If it finds none, the others need not search again."""
        if self._scanners is None:
            try:
                toolkit = choose_toolkit(self._build.services, [soc], self._build.say)
                self._build.record.toolkit = toolkit.id
                scans = Scans(self._build, toolkit, self._options)
                self._scanners = scans, Prefetcher(scans, self._requests)
            except FarmError as error:
                self._scanners = FarmError(NO_OWN_COMPILER) if str(error) == NO_COMPILER else error
        if isinstance(self._scanners, FarmError):
            raise FarmError(str(self._scanners))
        return self._scanners

    def _reason_build_ended(self) -> FarmError:
        self.concluded.wait(CONCLUSION_SECONDS)
        return FarmError(self._build.record.error or "The command ended before this call did.")


@dataclass
class CallCounts:
    """An entry for each call, in lists, which threads can append to."""

    served: list[str] = field(default_factory=list)
    # Why each went to the real compiler, or failed.
    passed_on: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)

    def lines(self, status: int) -> Iterator[str]:
        groups = {"served": self.served, "passed to the real compiler": self.passed_on, "failed": self.failed}
        total = sum(map(len, groups.values()))
        parts = ", ".join(f"{len(calls):,} {word}" for word, calls in groups.items() if calls)
        yield f"{counted(total, 'call')} of asc_opc: {parts}." if total else NO_CALL
        yield from _reasons("passed on", self.passed_on)
        yield from _reasons("failed", self.failed)
        if status:
            yield f"The command exited with {status}."
        elif self.failed:
            yield (
                f"WARNING: THE COMMAND EXITED WITH 0, BUT {counted(len(self.failed), 'call').upper()} OF "
                "asc_opc FAILED. Kernels are missing from its output: do not ship it."
            )


def _reasons(word: str, reasons: list[str]) -> Iterator[str]:
    counts = Counter(reasons)
    for reason, number in counts.most_common(MAX_REASONS):
        yield f"    {number:,} {word}: {reason}"
    if len(counts) > MAX_REASONS:
        yield f"    and {counted(len(counts) - MAX_REASONS, 'more reason')}"
