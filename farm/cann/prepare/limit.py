"""Limits a tree to the selected operators, and tells farm's limit from one that the user has set."""

from collections.abc import Mapping, Set

from farm.cann.prepare.state import TreeState
from farm.cann.prepare.units import is_shared
from farm.cann.tree import LIMIT, NEEDED, PROFILES, Tree, declared_project, names_in

# farm keeps these in cmake's cache, which outlives its record: the limit that it set, and the user's own.
FARMS_LIMIT, USERS_LIMIT = "FARM_OP_NAME", "FARM_USER_OP_NAME"
# And an option that it turned on for the sake of that limit.
TURNED_ON = "FARM_TURNED_ON"
EARLIER_OPERATORS_KEPT = 8


def users_limit(state: TreeState, cache: Mapping[str, str]) -> set[str]:
    """The one that the user has given cmake. farm's own may have grown, since ops-cv adds dependencies."""
    left = state.saved_record.cache if state.saved_record else {}
    is_as_left = all(cache.get(name) == left.get(name) for name in (LIMIT, FARMS_LIMIT))
    is_farms = cache.get(FARMS_LIMIT) and (is_as_left or cache.get(LIMIT) == cache[FARMS_LIMIT])
    return names_in(cache.get(USERS_LIMIT if is_farms else LIMIT, ""))


def is_limited_by_farm(state: TreeState) -> bool:
    return bool(state.tree.limit) and not users_limit(state, state.tree.cache)


def lacking(state: TreeState, units: Set[str]) -> set[str]:
    """What must yet be configured to give these units the kernels of a whole tree."""
    known = units & state.units.all
    needed = state.effects.needed_for(known) if state.tree.limit else known
    return {unit for unit in needed if not state.is_configured(unit)}


def with_earlier_selection(state: TreeState, units: Set[str], within: Set[str]) -> list[str]:
    """So that working on two operators in turn costs nothing. One that broke the last try stays out."""
    record, operators = state.saved_record, state.units.operators
    earlier = record.selection or [] if record and record.is_finished and record.library else []
    # A repository may accept an example only by itself.
    if not state.units.examples.isdisjoint([*units, *earlier]):
        earlier = []
    kept = [unit for unit in earlier if unit in operators and unit not in units]
    kept = [unit for unit in kept if unit in within or not within]
    return [*sorted(units), *kept[: max(EARLIER_OPERATORS_KEPT, len(units))]]


def limiting_options(state: TreeState, units: Set[str] | None, users: Set[str]) -> list[str]:
    """`units` is None for the whole tree. ops-nn needs shared folders named too."""
    needed = sorted(state.effects.needed_for(units)) if units else []
    limit = [unit for unit in needed if not is_shared(unit)]
    lists = {LIMIT: limit, NEEDED: needed, FARMS_LIMIT: limit, USERS_LIMIT: sorted(users)}
    return [
        *_option_for_limit(state.tree, is_limited=bool(limit)),
        *(f"-D{name}={';'.join(names)}" for name, names in lists.items()),
    ]


def _option_for_limit(tree: Tree, *, is_limited: bool) -> list[str]:
    """A fork that merely builds as ops-math does may mean something else by it."""
    profile = PROFILES.get(declared_project(tree.root))
    option = profile.needed_for_a_limit if profile else ""
    if is_limited and option and not tree.is_on(option):
        return [f"-D{option}=ON", f"-D{TURNED_ON}={option}"]
    earlier = tree.cache.get(TURNED_ON)
    return [f"-D{earlier}=OFF", f"-U{TURNED_ON}"] if earlier and not is_limited else []
