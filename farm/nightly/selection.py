"""Which operators a nightly's tree has, and whether its `ops` and `exclude` name any of them."""

from collections.abc import Iterator, Sequence

from farm.cann.plan.plan import Planner, planners
from farm.cann.tree import CMAKE_CACHE, find_tree
from farm.errors import InputError, suggestion
from farm.nightly.config import TreeConfig


def planner_of(tree: TreeConfig, soc: str, usual_profile: str | None) -> Planner:
    if not (tree.folder / CMAKE_CACHE).is_file():
        raise InputError(f"{tree.folder} has no {CMAKE_CACHE}. Have its prepare command run `farm prepare`.")
    (planner,) = planners(find_tree(tree.folder, tree.profile or usual_profile), [soc], [])
    return planner


def unmatched_patterns(tree: TreeConfig, of_each_soc: Sequence[Planner]) -> Iterator[tuple[str, str]]:
    """Each with its message."""
    declared = [(planner, one) for planner in of_each_soc for one in planner.ops_info.declarations]
    for pattern in (*tree.ops, *tree.exclude):
        if not any(planner.matches(one, [pattern]) for planner, one in declared):
            hint = suggestion(pattern.strip("*"), {one.type for _, one in declared})
            fix = hint or " Correct the nightly file."
            yield pattern, f"No operator of {tree.label} matches {pattern!r}.{fix}"


def warnings_before_preparing(tree: TreeConfig, usual_profile: str | None) -> list[str]:
    """Only warnings, since tonight's prepare command may bring the operator, or make the tree readable."""
    if not (tree.ops or tree.exclude):
        return []
    try:
        of_each_soc = [planner_of(tree, soc, usual_profile) for soc in tree.socs]
        return [text for _, text in unmatched_patterns(tree, of_each_soc)]
    except InputError as error:
        return [f"The `ops` and `exclude` of {tree.label} cannot be checked until it is prepared. {error}"]
