"""Decides the least that leaves the selected operators as preparing a fresh checkout would."""

import os
from collections.abc import Sequence, Set
from dataclasses import dataclass, field

from farm.cann.compiler.debug_flags import CACHE_OPTIONS
from farm.cann.prepare.cmake_options import CmakeOptions
from farm.cann.prepare.copies import changes_that_cmake_must_copy, outdated_copies
from farm.cann.prepare.limit import lacking
from farm.cann.prepare.originals import Mismatch
from farm.cann.prepare.record import PrepareRecord, library_mark
from farm.cann.prepare.staleness import Stale, Staleness
from farm.cann.prepare.state import TreeState
from farm.cann.prepare.targets import COMMANDS_TARGET, LIBRARY_TARGET
from farm.cann.tree import BINARY_CONFIG


@dataclass
class Work:
    # None for the whole tree.
    units: Set[str] | None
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
    """`wants_commands` asks for upstream's list of commands too."""
    if reason := _why_configure(state, units, socs, options, targets):
        return Work(units, reason, configures=True, targets=targets)
    tree, record = state.tree, state.record
    assert record
    stale = list(Staleness(state).of_products(lambda unit: units is None or unit in units, []))
    copies = outdated_copies(state, units, socs)
    has_commands = all(tree.commands_folder(soc).exists() for soc in socs)
    outdates_commands = has_commands and _outdates_commands(state, record, copies)
    writes_commands = wants_commands and record.has_commands and (outdates_commands or not has_commands)
    # The record then takes all sources for built, so no target runs without the library's.
    runs_make = bool(stale or writes_commands or record.library != library_mark(tree))
    if reason := _why_make_is_not_enough(state, stale, runs_make=runs_make):
        return Work(units, reason, configures=True, targets=targets)
    if not record.is_finished:
        return Work(units, "The last try failed.", targets=targets, copies=copies)
    reasons = [*(one.message for one in stale), *(one.cause for one in copies)]
    if record.library != library_mark(tree):
        reasons.append(f"{tree.library} is not the one that farm built last.")
    if outdates_commands or writes_commands:
        reasons.append("Upstream's list of compile commands is out of date.")
    library = [one for one in targets if LIBRARY_TARGET in one] or targets
    commands = [one for one in targets if writes_commands and one.startswith(COMMANDS_TARGET)]
    needed = [*library, *commands] if runs_make else []
    return Work(units, reasons[0] if reasons else "", False, needed, copies, outdates_commands)


def _outdates_commands(state: TreeState, record: PrepareRecord, copies: Sequence[Mismatch]) -> bool:
    tree = state.tree
    return (
        record.is_cut_short
        or any(one.copy.is_relative_to(tree.tbe / "config") for one in copies)
        or any(path.startswith(BINARY_CONFIG) for path in state.changes)
        or any(tree.cache.get(name) != record.cache.get(name) for name in CACHE_OPTIONS)
    )


def _why_make_is_not_enough(state: TreeState, stale: Sequence[Stale], *, runs_make: bool) -> str:
    if reason := next((one.message for one in stale if one.kind != "library"), ""):
        return reason
    if path := next(changes_that_cmake_must_copy(state), None):
        return f"{os.path.normpath(state.tree.root / path)} has changed, and only cmake knows its copy."
    if runs_make and (path := _source_that_came_or_went(state)):
        return f"{state.tree.root / path} has come or gone since the library was built."
    return ""


def _source_that_came_or_went(state: TreeState) -> str | None:
    """In an operator that is configured but not selected. make would stop at a source that is gone."""
    for path, how in state.changes.items():
        outdated = state.effects_of_changes.outdated_by(path, how)
        if outdated.changes_source_list and any(map(state.is_configured, outdated.library)):
            return path
    return None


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
    if record.stage == "configuring" or (record.is_cut_short and not record.is_finished):
        return "The last try did not finish."
    has_failed = not (record.library or record.is_cut_short)
    if has_failed and record.failed_for != (None if units is None else sorted(units)):
        return "The last try failed, with other operators."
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
