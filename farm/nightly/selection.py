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


def unmatched_patterns(
    tree: TreeConfig, of_each_soc: Sequence[Planner], *, is_partial: bool
) -> Iterator[tuple[str, str]]:
    """Each with its message. `is_partial` says that the nightly file may give the tree more SOCs."""
    declared = [(planner, one) for planner in of_each_soc for one in planner.ops_info.declarations]
    socs = ", ".join(planner.soc for planner in of_each_soc)
    fix = f" This was checked only for {socs}." if is_partial else " Correct the nightly file."
    for pattern in (*tree.ops, *tree.exclude):
        if not any(planner.matches(one, [pattern]) for planner, one in declared):
            hint = suggestion(pattern.strip("*"), {one.type for _, one in declared})
            yield pattern, f"No operator of {tree.label} matches {pattern!r}.{hint}{fix}"


def warnings_before_preparing(
    tree: TreeConfig, usual_profile: str | None, *, is_partial: bool
) -> Iterator[str]:
    """Only warnings, since tonight's prepare command may bring the operator, or make the tree readable."""
    if not (tree.ops or tree.exclude):
        return
    # A tree that is prepared for one SOC at a time can be read only for the last.
    prepared, errors = [], []
    for soc in tree.socs:
        try:
            prepared.append(planner_of(tree, soc, usual_profile))
        except InputError as error:
            errors.append(error)
    if not prepared:
        yield f"The `ops` and `exclude` of {tree.label} cannot be checked until it is prepared. {errors[0]}"
        return
    yield from (text for _, text in unmatched_patterns(tree, prepared, is_partial=is_partial or bool(errors)))
    for planner in prepared:
        if planner.narrow(tree.ops, tree.exclude) and not planner.selected:
            yield f"The `ops` and `exclude` of {tree.label} leave no operator for {planner.soc}."
