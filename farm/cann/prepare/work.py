"""Decides the least that leaves the selected operators as preparing a fresh checkout would."""

import os
from collections.abc import Sequence, Set
from dataclasses import dataclass, field

from farm.cann.compiler.debug_flags import CACHE_OPTIONS
from farm.cann.prepare.cmake_options import CmakeOptions
from farm.cann.prepare.copies import changes_that_cmake_must_copy, outdated_copies
from farm.cann.prepare.limit import lacking
from farm.cann.prepare.originals import Mismatch
from farm.cann.prepare.record import library_mark
from farm.cann.prepare.staleness import Staleness
from farm.cann.prepare.state import TreeState
from farm.cann.prepare.targets import COMMANDS_TARGET, LIBRARY_TARGET
from farm.cann.tree import BINARY_CONFIG


@dataclass
class Work:
    # A sentence. It is empty if there is nothing to do.
    reason: str = ""
    configures: bool = False
    targets: Sequence[str] = ()
    copies: Sequence[Mismatch] = field(default_factory=list)
    # Upstream's list of compile commands no longer holds. A build does not need a new one.
    outdates_commands: bool = False


def find_work(
    state: TreeState,
    units: Set[str] | None,
    socs: Sequence[str],
    options: CmakeOptions,
    targets: Sequence[str],
    *,
    wants_commands: bool,
) -> Work:
    """`units` is None for the whole tree. `wants_commands` asks for upstream's list of commands too."""
    if reason := _why_configure(state, units, socs, options, targets):
        return Work(reason, configures=True, targets=targets)
    tree, record = state.tree, state.record
    assert record
    stale = list(Staleness(state).of_products(lambda unit: units is None or unit in units, []))
    if reason := next((one.message for one in stale if one.kind != "library"), ""):
        return Work(reason, configures=True, targets=targets)
    if path := next(changes_that_cmake_must_copy(state), None):
        reason = f"{os.path.normpath(tree.root / path)} has changed, and only cmake knows its copy."
        return Work(reason, configures=True, targets=targets)
    copies = outdated_copies(state, units, socs)
    if not record.is_finished:
        return Work("The last try did not finish.", targets=targets, copies=copies)
    reasons = [*(one.message for one in stale), *(one.cause for one in copies)]
    needed: list[str] = []
    if stale or record.library != library_mark(tree):
        reasons.append(f"{tree.library} is not the one that farm built last.")
        needed += [one for one in targets if LIBRARY_TARGET in one] or targets
    commands = [tree.commands_folder(soc) for soc in socs]
    outdates_commands = any(map(os.path.exists, commands)) and (
        any(one.copy.is_relative_to(tree.tbe / "config") for one in copies)
        or any(path.startswith(BINARY_CONFIG) for path in state.changes)
        or any(tree.cache.get(name) != record.cache.get(name) for name in CACHE_OPTIONS)
    )
    if outdates_commands or (
        wants_commands and record.has_commands and not all(map(os.path.exists, commands))
    ):
        reasons.append("Upstream's list of compile commands is out of date.")
        needed += [one for one in targets if wants_commands and one.startswith(COMMANDS_TARGET)]
    return Work(reasons[0] if reasons else "", False, needed, copies, outdates_commands)


def _why_configure(
    state: TreeState,
    units: Set[str] | None,
    socs: Sequence[str],
    options: CmakeOptions,
    targets: Sequence[str],
) -> str:
    tree, record = state.tree, state.record
    if not tree.project:
        return "It is not configured."
    if list(socs) != tree.configured_socs():
        return f"It is not configured for {socs[0]}{' alone' if socs[0] in tree.configured_socs() else ''}."
    if tree.former_root:
        return "It was moved or copied."
    if not (record and state.has_source_digests and record.targets == list(targets)):
        return "farm has no record of how it was prepared."
    is_same_selection = units == record.selection if units is None else units == set(record.selection or ())
    if record.stage == "configuring" or (record.stage == "building" and not is_same_selection):
        return "The last try did not finish."
    if record.cmake_args != options.wanted:
        return "The toolkit's path or the setting cmake_args has changed."
    if changed := record.changed_options(tree):
        return f"The cmake option {min(changed)} has changed."
    if units is None and tree.limit:
        return "It is configured for only some of its operators."
    if units and (missing := lacking(state, units)):
        return f"It is not configured for {state.units.label(min(missing & units or missing))}."
    deleted = (tree.root / path for path in record.generated if not os.path.exists(f"{tree.root}/{path}"))
    return next((f"{path} was deleted." for path in deleted), "")
