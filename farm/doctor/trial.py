"""Compiles one kernel of a tree, serially and as any build would. It caches and publishes nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from farm.action import Action, Inputs
from farm.cann.plan.plan import Operator, Plan
from farm.coordinator.build import Build
from farm.coordinator.graph import Step
from farm.doctor.findings import CheckResult, ok, problem, warning
from farm.doctor.trial_checks import REPORT_IT, check_keys, check_outputs, check_run
from farm.doctor.trial_report import TrialReport, traced
from farm.errors import Cancelled, Exit, InputError
from farm.journal import UNSUCCESSFUL, Journal, StepRecord
from farm.kernels.steps import CompileOptions, KernelSteps, KernelTarget
from farm.kernels.toolkit_choice import choose_toolkit
from farm.kernels.user_paths import UserPaths
from farm.services import Services
from farm.store.snapshot import Snapshot
from farm.store.store import Store

# A kernel with one of these in its sources does without the tiling library.
OWN_TILING = (b"REGISTER_TILING_DEFAULT", b"REGISTER_NONE_TILING")


class _Candidate(NamedTuple):
    operator: Operator
    step: Step
    needs_library: bool


class _TrialTarget(KernelTarget):
    """Under its own name, so that no operator's history comes from a compile that was wrapped."""

    def __init__(self, soc: str, steps: Sequence[Step], paths: UserPaths, services: Services) -> None:
        super().__init__("doctor", soc, steps, paths)
        self._services = services
        self.blind_workers: list[str] = []

    def deliver(self) -> None:
        # Asked now, since an embedded worker ends with the build.
        self.blind_workers = [w.name for w in self._services.board.workers() if not w.sees_opens]


class Trial:
    report: TrialReport | None = None

    def __init__(self, plans: Sequence[Plan]) -> None:
        if not (usable := [plan for plan in plans if plan.operators]):
            raise InputError(f"{plans[0].tree.root} has no kernel to try. `farm plan` says why.")
        self.plan = usable[0]

    def produce(self, build: Build) -> None:
        plan = self.plan
        toolkit = choose_toolkit(build.services, [plan.soc], build.say)
        build.describe(toolkits=[toolkit.id])
        options = CompileOptions(cache="off")
        kernel_steps = KernelSteps(plan.tree, plan.soc, build.snapshot, build.settings, toolkit, options)
        operator, step, self._needs_library = _choose(plan.operators, kernel_steps, build.snapshot)
        self._action = step.action()
        self._compile = replace(step, action=lambda: traced(self._action), tiling_keys="serial")
        # Afterwards, so that it finds the first one's sandbox, whose path an object may hold.
        again = replace(step, name=f"{step.name} ({step.tiling_keys})", after=[self._compile], shard=None)
        self._again = [] if step.tiling_keys == "serial" else [again]
        self._list_step = replace(kernel_steps.list_step(operator, [self._compile]), cache="off")
        steps = [self._compile, self._list_step, *self._again]
        self._target = _TrialTarget(plan.soc, steps, kernel_steps.user_paths(operator.script), build.services)
        build.add(self._target)

    def findings(self, journal: Journal, store: Store) -> Iterator[CheckResult]:
        if journal.build.exit_code == Exit.INTERRUPTED:
            raise Cancelled(journal.build.error)
        if journal.build.error:
            yield problem("compile", journal.build.error, "", Exit(journal.build.exit_code or Exit.FARM))
            return
        record, result = self._compile.record, self._compile.result
        log = store.get(record.log).decode(errors="replace") if record.log else ""
        if log:
            self.report = TrialReport.of(self._action, record, log)
            yield from _judged_as(record, check_run(self.report))
        if result and self.report:
            outputs = {path: store.get(file.digest) for path, file in result.outputs.items()}
            opened = None if result.worker in self._target.blind_workers else result.opened_watched
            yield from check_outputs(self.report, outputs, opened=opened, needs_library=self._needs_library)
            yield _step_check(
                "compile.list", self._list_step.record, "an operator's list can be made of the JSON"
            )
            for again in self._again:
                other = (
                    {path: store.get(f.digest) for path, f in again.result.outputs.items()}
                    if again.result
                    else None
                )
                yield check_keys(self.report, outputs, again.tiling_keys, again.record, other)
            for attempt in record.failed_attempts:
                text = f"first, on {attempt.worker}, {attempt.message}"
                yield warning("compile.attempt", text, "Run this on that host, with FARM_REDIS_URL empty.")
        yield _step_check("compile", record, f"{record.worker} built and verified {record.name}")


def _choose(operators: Sequence[Operator], kernel_steps: KernelSteps, snapshot: Snapshot) -> _Candidate:
    """A small operator's first kernel, and if possible one that needs the tiling library."""
    candidates = []
    for operator in sorted(operators, key=lambda operator: len(operator.kernels)):
        alone = replace(operator, kernels=operator.kernels[:1])
        (step,) = kernel_steps.compiles(alone.script, alone.kernels)
        candidates.append(_Candidate(alone, step, _needs_library(step.action(), snapshot)))
        if candidates[-1].needs_library:
            return candidates[-1]
    return candidates[0]


def _needs_library(action: Action, snapshot: Snapshot) -> bool:
    files = Inputs.model_validate_json(snapshot.read(action.inputs)).files.values()
    return not any(mark in snapshot.read(file.digest) for file in files for mark in OWN_TILING)


def _judged_as(step: StepRecord, findings: Iterator[CheckResult]) -> Iterator[CheckResult]:
    """Whether a failure is the kernel's or the farm's is for the worker to say, as in any build."""
    for found in findings:
        yield (
            found.model_copy(update={"exit_code": UNSUCCESSFUL.get(step.state, Exit.FARM)})
            if found.exit_code
            else found
        )


def _step_check(check: str, step: StepRecord, success: str) -> CheckResult:
    if step.state == "built":
        return ok(check, success)
    fix = REPORT_IT if step.state == "failed" else ""
    return problem(check, f"{step.name}: {step.message}", fix, UNSUCCESSFUL.get(step.state, Exit.FARM))
