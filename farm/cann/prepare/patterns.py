"""Finds the operators that names, globs and folders select in the sources, before anything is generated."""

from collections.abc import Sequence

from farm.cann.plan.plan import Planner, all_excluded, no_match
from farm.cann.prepare.state import TreeState
from farm.errors import InputError, suggestion


def named_units(
    state: TreeState, soc: str, patterns: Sequence[str], exclude: Sequence[str], *, must_match: bool
) -> set[str]:
    """With those that match in the ops-info that the tree has now, since a plan would have them."""
    units = state.units
    planner = Planner(state.tree, soc, []) if soc and state.tree.ops_info(soc).is_file() else None

    def matching(pattern: str) -> set[str]:
        found = {unit for unit in units.matching(pattern) if state.effects.is_defined_for(unit, soc)}
        declared = (one for one in planner.selected if planner.matches(one, [pattern])) if planner else ()
        return found | {units.unit_of(one.type, one.name) or one.name for one in declared}

    selected: set[str] = set()
    for pattern in patterns:
        if (found := matching(pattern)).isdisjoint(units.operators) and must_match:
            found = _operators_of_unknown_type(state, soc, pattern)
        selected |= found
    if (kept := selected.difference(*map(matching, exclude))).isdisjoint(units.operators) and must_match:
        raise InputError(all_excluded(exclude))
    return kept


def _operators_of_unknown_type(state: TreeState, soc: str, pattern: str) -> set[str]:
    """A macro may give the type of an operator. A misspelt name must not cost a configuring, though."""
    types = {unit: state.units.operators[unit] for unit in state.operators_for(soc)}
    known = [(op_type, unit) for unit, own in types.items() for op_type in own or [unit]]
    is_near_a_name = suggestion(pattern.strip("*"), (name for pair in known for name in pair))
    typeless = {unit for unit, own in types.items() if not own}
    if not typeless or "/" in pattern or state.units.matching(pattern) or is_near_a_name:
        raise InputError(no_match(soc or str(state.tree.root), pattern, known))
    return typeless
