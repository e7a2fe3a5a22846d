"""Turns a selection into plans: of a prepared tree, or as far as that is possible before preparing."""

import time
from collections.abc import Sequence, Set
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from farm.cann.plan.kernel_choice import with_kernels
from farm.cann.plan.plan import Plan, planners, plans_of
from farm.cann.tree import LIMIT, find_tree
from farm.kernels.output_paths import output_paths
from farm.kernels.selection import Selection
from farm.system.text import listed

if TYPE_CHECKING:
    from farm.kernels.changed import ChangeSelector, Reasons


@dataclass
class SelectedPlans:
    plans: list[Plan]
    # The operators that cannot be planned until the tree is prepared for them.
    unplanned: list[str] = field(default_factory=list)
    # Why --changed selects each operator, for people and for programs.
    lines: list[str] = field(default_factory=list)
    extra_json: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def plan_selection(selection: Selection) -> SelectedPlans:
    """For a tree that has all that will be done to it for this command."""
    if selection.may_prepare and selection.needs_nothing:
        return _narrowed(selection, _empty_plans(selection))
    # --changed configures only some of the operators that a pattern matches.
    may_lack = bool(selection.changed and selection.state.tree.limit)
    return _narrowed(selection, _plans(selection, may_lack=may_lack))


def plan_for_building(selection: Selection) -> SelectedPlans:
    """A build must not pass over selected operators. Only farm's own preparing is sure to have added them."""
    if selection.command or not selection.may_prepare:
        selection.refuse_unconfigured()
    return plan_selection(selection)


def preview_selection(selection: Selection) -> SelectedPlans:
    """For a tree that a build would prepare first."""
    plans = _plans(selection, may_lack=True) if selection.has_ops_info() else _empty_plans(selection)
    return _narrowed(selection, plans, _unplanned_units(selection, plans))


def _plans(selection: Selection, *, may_lack: bool) -> list[Plan]:
    """If the ops-info `may_lack` operators, a pattern need only match in the sources."""
    request, state = selection.request, selection.state
    tree = state.tree if state.tree.project else find_tree(request.root, selection.settings.profile)

    def may_be_unconfigured(pattern: str) -> bool:
        is_left_out = tree.limit and pattern in request.exclude
        return bool((may_lack or is_left_out) and state.units.matching(pattern))

    plans = plans_of(planners(tree, request.socs, request.patterns, request.exclude, may_be_unconfigured))
    if selection.may_prepare and (units := selection.units) is not None:
        return [replace(plan, would_select=units.__contains__) for plan in plans]
    return plans


def _empty_plans(selection: Selection) -> list[Plan]:
    return [
        Plan(selection.state.tree, soc, [], [], False, time.time(), is_emptied=True) for soc in selection.socs
    ]


def _unplanned_units(selection: Selection, plans: Sequence[Plan]) -> set[str]:
    state, units = selection.state, selection.state.units
    wanted = state.operators_for(selection.soc) if selection.units is None else selection.units
    wanted = set(filter(units.has_kernel, wanted & units.operators.keys()))
    if all(plan.is_emptied for plan in plans):
        return wanted
    # An operator with no kernels for this SOC is configured, and yet in no plan.
    copied = {
        unit for unit in wanted if state.is_configured(unit) and (state.tree.tbe / "ascendc" / unit).exists()
    }
    return wanted - copied - {units.of(operator) for plan in plans for operator in plan.operators}


def _narrowed(selection: Selection, plans: list[Plan], unplanned: Set[str] = frozenset()) -> SelectedPlans:
    request = selection.request
    if selection.changed and selection.may_prepare and not (request.patterns or request.exclude):
        emptied = selection.changed.emptied
        plans = [
            one if one.is_emptied else replace(one, deleted=frozenset(emptied(one, selection.state)))
            for one in plans
        ]
    if request.kernels or request.dtypes:
        # Which operators are there to match is then a matter of chance.
        plans = with_kernels(
            plans, request.kernels, request.dtypes, must_match=not (selection.changed or unplanned)
        )
    selected = SelectedPlans(plans, sorted(map(selection.state.units.label, unplanned)))
    if selection.changed:
        _keep_only_changed(selection, selection.changed, selected, unplanned)
    if selection.changed or (selection.state.tree.limit and not request.patterns):
        selected.plans = [_with_deleted(selection, plan) for plan in selected.plans]
    return selected


def _keep_only_changed(
    selection: Selection, changed: "ChangeSelector", selected: SelectedPlans, unplanned: Set[str]
) -> None:
    from farm.kernels.changed_report import changed_json, changed_lines

    state, label = selection.state, selection.state.units.label
    units = selection.units if state.units.operators else None
    reasons: Reasons = {}
    for number, plan in enumerate(selected.plans):
        if not plan.is_emptied:
            selected.plans[number], own = changed.narrow(
                plan, state, selection.settings, units, is_up_to_date=selection.may_prepare
            )
            reasons |= own
    reasons |= {(selection.soc, label(unit)): changed.reason_for(unit) for unit in sorted(unplanned)}
    selected.lines = list(changed_lines(changed.comparison, reasons))
    selected.extra_json["changed"] = changed_json(changed.comparison, reasons)
    selected.warnings += filter(None, [changed.comparison.warning])
    if units is not None and (beyond := sorted(map(label, selection.in_sources - units))):
        selected.warnings.append(f"The changes can also affect {listed(beyond)}, which {LIMIT} leaves out.")


def _with_deleted(selection: Selection, plan: Plan) -> Plan:
    from farm.kernels.provenance import deleted_operators

    request = selection.request
    (root,) = output_paths(plan.tree, [plan.soc], request.output, simulate=request.simulate)
    planned = {operator.folder for operator in plan.operators}
    return replace(plan, deleted=plan.deleted | deleted_operators(selection.state, root, plan.soc) - planned)
