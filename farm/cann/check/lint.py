"""Finds, without a compiler, what would stop a build of a tree or spoil its output."""

from collections.abc import Iterable
from contextlib import suppress

from farm.cann.check.findings import Findings
from farm.cann.check.predict import PredictedSupportInfo
from farm.cann.inputs.sources import SourceScanner
from farm.cann.inputs.tiling_library import tiling_library
from farm.cann.output.index_types import IndexTypes
from farm.cann.parsing import NO_SECTION, read_ini
from farm.cann.plan.ops_info import OpsInfo
from farm.cann.plan.plan import Operator, Plan, Planner
from farm.cann.plan.upstream_plan import upstream_differences
from farm.cann.prepare.staleness import Stale, Staleness
from farm.cann.prepare.state import TreeState
from farm.errors import InputError, suggestion
from farm.store.snapshot import Snapshot


def lint(planner: Planner, scanner: SourceScanner, state: TreeState) -> tuple[Plan, Findings]:
    """All that is wrong with the planner's selection, and a plan of those operators that can be planned."""
    findings, operators = Findings(planner.soc), []
    for declared in planner.selected:
        with findings.catching("invalid", declared.type):
            if operator := planner.operator(declared):
                operators.append(operator)
    complete = planner.complete and not findings
    for warning in dict.fromkeys(planner.warnings):
        findings.warning("config", None, warning)
    with findings.catching("source", None):
        tiling_library(planner.tree, planner.soc, Snapshot())
    plan = Plan(planner.tree, planner.soc, operators, [], complete, planner.read_at)
    for warning in upstream_differences(plan):
        findings.warning("config", None, warning)
    staleness, reported = Staleness(state), set[Stale]()
    _report_stale(staleness.of_plan(plan), None, findings)
    for operator in operators:
        with findings.catching("source", operator.type):
            paths = scanner.sources(operator.script).inputs.files
            stale = dict.fromkeys(one for one in staleness.of_copies(operator, paths) if one not in reported)
            _report_stale(stale, operator.type, findings)
            reported.update(stale)
        _check_kernels(operator, findings)
        _check_key_ini(operator, findings)
    if planner.complete:
        _check_kernel_options(planner, findings)
    _check_index(planner, operators, findings)
    return plan, findings


def _report_stale(found: Iterable[Stale], op_type: str | None, findings: Findings) -> None:
    for stale in found:
        findings.error("source", op_type, f"{stale.message} Prepare the tree again.")


def _check_kernels(operator: Operator, findings: Findings) -> None:
    for kernel in operator.kernels:
        if refusal := PredictedSupportInfo(kernel).refusal():
            findings.error(
                "invalid", operator.type, f"{operator.binary_json}: kernel {kernel.name}: {refusal}."
            )
    if (written := PredictedSupportInfo(operator.kernels[0]).op_type) != operator.type:
        message = f"{operator.binary_json} has the op_type {written!r}, but belongs to {operator.type}."
        findings.warning("config", operator.type, message)


def _check_key_ini(operator: Operator, findings: Findings) -> None:
    sections = read_ini(operator.key_ini, []) if operator.key_ini else {}
    for name in sorted(sections.keys() - {operator.type}):
        place = "what comes before the first section" if name == NO_SECTION else f"[{name}]"
        message = f"{operator.key_ini}: {place} is ignored, since only [{operator.type}] is read."
        findings.warning("config", operator.type, message)
    section = sections.get(operator.type, {})
    if section.get(operator.soc) not in (None, section.get("default", "0")):
        message = f"{operator.key_ini}: the key {operator.soc} is ignored, since only `default` is read."
        findings.warning("config", operator.type, message)


def _check_kernel_options(planner: Planner, findings: Findings) -> None:
    tree = planner.tree
    known = {op_type for soc in tree.socs() for op_type in OpsInfo(tree, soc, []).sections}
    for path, sections in planner.rules.kernel_options.items():
        for name in sorted(sections.keys() - known):
            message = f"{path}: [{name}] names no operator of this tree.{suggestion(name, known)}"
            findings.warning("config", None, message)


def _check_index(planner: Planner, selected: list[Operator], findings: Findings) -> None:
    """Files the operators outside the selection too, since one operator can cost another its place."""
    operators = list(selected)
    for declared in set(planner.ops_info.declarations) - set(planner.selected):
        with suppress(InputError):
            operators += filter(None, [planner.operator(declared)])
    kernels = {
        f"{one.folder}/{kernel.name}.json": (one, kernel) for one in operators for kernel in one.kernels
    }
    index_types = IndexTypes(planner.soc)
    for _, (operator, kernel) in sorted(kernels.items()):
        index_types.add(kernel.name, operator.type, PredictedSupportInfo(kernel).support_info())
    types = {operator.type for operator in selected}
    for op_type, warning in index_types.warnings():
        if op_type in types:
            findings.warning("index", op_type, warning)
