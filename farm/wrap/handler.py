"""Answers a call of the compiler: from the farm if it can be, else by passing it to the real one."""

import threading
from collections.abc import Callable
from pathlib import Path

from farm.cann.compiler.log import NO_GIVEN_KEY
from farm.cann.plan.invocation import Invocation, NotUnderstood, Wanted, parse_invocation, wanted_by
from farm.cann.tree import tree_of_script
from farm.coordinator.build import Build, BuildOver
from farm.coordinator.graph import Step
from farm.errors import Crash, Exit, FarmError, InputError
from farm.journal import UNSUCCESSFUL
from farm.kernels.steps import CompileOptions
from farm.report.summary import failure_text
from farm.store.reader import MissingBlob
from farm.system.crashes import as_farm_error
from farm.system.logging import redact
from farm.wrap.compile_ahead import CompileAhead
from farm.wrap.counts import CallCounts
from farm.wrap.delivery import OutputWriter
from farm.wrap.requests import NOT_ASKED_FOR, KernelRequests, Request, has_ended
from farm.wrap.server import Call, Reply
from farm.wrap.toolkit import WrapToolkit
from farm.wrap.verdict import BUILT_LATER, Loss, MissingKernels

# The build's last deliveries and its journal come between its end and its verdict.
CONCLUSION_SECONDS = 30
# A kernel counts as missing from the start of its call, which may be killed or outlast the command.
UNFINISHED_CALL = Loss("Its call did not finish.")


class CallHandler:
    def __init__(
        self,
        build: Build,
        options: CompileOptions,
        choose_toolkit: Callable[[Call, str], WrapToolkit],
        *,
        scope: str = "",
        check: Callable[[Call], None] = lambda _: None,
        keeps_copies: bool = False,
    ) -> None:
        """`choose_toolkit` gets a call and its SOC, and `check` may refuse a call.

        Kernels have the `scope`, or else their SOC. If it `keeps_copies`, their files join the snapshot.
        """
        self.calls = CallCounts()
        self.missing = MissingKernels()
        self.crash: Crash | None = None
        self.concluded = threading.Event()
        # By output folder and name: the step that has served the last call for each kernel.
        self.last_steps: dict[tuple[Path, str], Step] = {}
        # The SOCs of the kernels that the real compiler was asked for.
        self.socs_passed_on: set[str] = set()
        self._build, self._choose_toolkit, self._check = build, choose_toolkit, check
        self._requests = KernelRequests(build, options, scope)
        self._writer = OutputWriter(build.services.store, build.snapshot if keeps_copies else None)
        self._ahead = CompileAhead(self._requests, self.note_error)
        # Scans are all computation, so they gain nothing from running side by side.
        self._scanning = threading.Lock()

    def answer(self, call: Call) -> Reply:
        self.calls.programs.add(call.program)
        wanted = None
        try:
            try:
                invocation = parse_invocation(call.args, call.cwd)
                self.missing.note(wanted := invocation.wanted, UNFINISHED_CALL)
                self._check(call)
                return self._serve(call, invocation)
            except NotUnderstood as why:
                wanted = wanted or wanted_by(call.args, call.cwd)
                return self._pass_on(call, wanted, str(why))
        except Exception as cause:
            error = self.note_error(cause)
            reason = redact(str(error))
            self.calls.failed.append(reason)
            is_callers_fault = isinstance(error, InputError) or call.is_gone()
            self.missing.note(wanted, Loss(reason, Exit.FAILED if is_callers_fault else Exit.FARM))
            return Reply(1, err=f"{call.program}: error: {reason}\n")

    def note_error(self, error: BaseException) -> FarmError:
        """A bug in any thread ends the build in error once the command has ended."""
        if isinstance(reason := as_farm_error(error), Crash):
            self.crash = reason
        return reason

    def close(self) -> None:
        """For a build that goes on after the command. It drops the steps that are not wanted."""
        with self._scanning:
            steps, wanted = self._requests.close(), set(self.last_steps.values())
        self.concluded.set()
        unwanted = {
            step: BUILT_LATER if step.urgent else NOT_ASKED_FOR for step in steps if step not in wanted
        }
        # Those of a call that was killed.
        abandoned = {step: "its call did not finish" for step in wanted if not has_ended(step)}
        self._build.drop(unwanted | abandoned)

    def _pass_on(self, call: Call, wanted: Wanted | None, why: str) -> Reply:
        if not call.real_compiler:
            raise FarmError(f"{why} Only the real {call.program} can take this call, and none is on PATH.")

        if wanted:
            self._check(call)
            self.socs_passed_on.add(wanted.soc)
            for name in wanted.names:
                self.last_steps.pop((wanted.output, name), None)

        def note_end(status: int, log: str) -> None:
            is_accepted = status == 0 or (status == 1 and NO_GIVEN_KEY in log)
            loss = Loss(f"The real {call.program} exited with {status}.")
            self.missing.note(wanted, None if is_accepted else loss)

        self.calls.passed_on.append(why)
        self.missing.note(wanted, UNFINISHED_CALL)
        return Reply(None, when_ended=note_end)

    def _serve(self, call: Call, invocation: Invocation) -> Reply:
        try:
            try:
                return self._build_kernels(call, invocation)
            except MissingBlob:
                return self._build_kernels(call, invocation)
        except NotUnderstood:
            raise
        except (FarmError, BuildOver) as error:
            self._writer.remove_old(invocation)
            raise error if isinstance(error, FarmError) else self._reason_build_ended() from None

    def _build_kernels(self, call: Call, invocation: Invocation) -> Reply:
        steps = self._place(call, invocation)
        # Before the wait, so that nothing old is left even if the caller or this process is killed.
        self._writer.remove_old(invocation, spared=steps)
        if not self._requests.wait(steps, call.is_gone):
            raise FarmError("The caller was killed before its kernels were ready.")
        for excuse in (step.record.message for step in steps if step.record.state == "not_run"):
            if excuse == NOT_ASKED_FOR:
                # A guess failed just as the call came.
                return self._build_kernels(call, invocation)
            if not self._requests.is_closed:
                raise NotUnderstood(excuse)
        try:
            log = "".join(self._writer.deliver(invocation, step) for step in steps)
        except MissingBlob:
            self._requests.forget(steps)
            raise
        if failures := [step for step in steps if not step.result]:
            self.calls.failed.append(reason := f"A kernel of {invocation.op_type} was not built.")
            for step in steps:
                code = UNSUCCESSFUL.get(step.record.state, Exit.FARM)
                own = invocation.wanted._replace(names=[step.name])
                self.missing.note(own, None if step.result else Loss(reason, code))
            reports = (f"{failure_text(self._build.record.id, [step.record])}\n" for step in failures)
            return Reply(max(1, failures[-1].exit_status), out=log, err="".join(reports))
        self.calls.served.append(call.program)
        self.missing.note(invocation.wanted, None)
        if is_left_out := any(step.result and not step.result.outputs for step in steps):
            self.calls.left_out.append(invocation.op_type)
        return Reply(int(is_left_out), out=log)

    def _place(self, call: Call, invocation: Invocation) -> list[Step]:
        with self._scanning:
            if self._requests.is_closed:
                raise BuildOver
            request = self._admit(call, invocation)
            scan = self._requests.fresh_scan(request)
            try:
                steps = self._requests.place(scan, invocation, invocation.kernels, is_guess=False)
            except InputError as error:
                # The sources cannot travel, or are incomplete: the compiler copes, or says why not.
                raise NotUnderstood(str(error)) from None
            self.last_steps.update({(invocation.output, step.name): step for step in steps})
        self._ahead.follow(request, scan)
        return steps

    def _admit(self, call: Call, invocation: Invocation) -> Request:
        services, soc = self._build.services, invocation.soc
        if soc not in services.socs:
            if services.embedded:
                raise NotUnderstood(f"The local worker started without the SOC {soc}. Add it to FARM_SOCS.")
            services.socs.append(soc)
        toolkit = self._choose_toolkit(call, soc)
        tree = tree_of_script(invocation.script, toolkit.settings.profile)
        return Request(call.program, invocation, toolkit.admit(call, tree), tree, toolkit.choice)

    def _reason_build_ended(self) -> FarmError:
        self.concluded.wait(CONCLUSION_SECONDS)
        return FarmError(self._build.record.error or "The command ended before this call did.")
