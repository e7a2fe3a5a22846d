"""Where an output root's kernels came from, and whether the tree still gives those kernels."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from farm.action import digest_of
from farm.cann.plan.ops_info import OpsInfo
from farm.cann.plan.plan import Operator, Plan
from farm.cann.prepare.repository import Role
from farm.cann.prepare.state import TreeState
from farm.cann.tree import LIMIT
from farm.publish.manifest import OperatorOrigin, relative_source
from farm.publish.published import Published, published_operators
from farm.system.files import as_text


def unit_of(origin: OperatorOrigin, folder: str, state: TreeState) -> str | None:
    return state.units.unit_of(origin.type, state.tree.profile.operator_name(folder))


def published_from(tree: Path, root: Path, published: Mapping[str, Published]) -> dict[str, OperatorOrigin]:
    source = relative_source(root, tree.resolve())
    return {folder: one.origin for folder, one in published.items() if one.entry.source == source}


def noted_flags(flags: Mapping[str, str]) -> list[str]:
    return [f"--{flag}={value}" for flag, value in sorted(flags.items())]


def fingerprint_of(operator: Operator, state: TreeState) -> str:
    """In a tree that has only the prepared files, the binary JSON stands for them."""
    if unit := state.units.of(operator):
        return state.fingerprint(unit, operator.soc)
    return digest_of(json.dumps([[one.document, dict(one.flags)] for one in operator.kernels]).encode())


def definition_of(operator: Operator, state: TreeState) -> str:
    unit = state.units.of(operator)
    return as_text(min(state.units.files(unit, Role.DEFINITION), default="")) if unit else ""


def why_outdated(
    published: Published, state: TreeState, unit: str, soc: str, flags: Mapping[str, str]
) -> str | None:
    entry, origin = published
    if origin.is_partial:
        return "only a part of it"
    if entry.flags and entry.flags != noted_flags(flags):
        return f"kernels that were built with {' '.join(entry.flags)}"
    return None if origin.fingerprint == state.fingerprint(unit, soc) else "kernels from other sources"


def deleted_operators(state: TreeState, root: Path, soc: str) -> frozenset[str]:
    """The folders of those that the sources no longer define. To be merely not configured is not enough."""

    def is_deleted(folder: str, note: OperatorOrigin) -> bool:
        unit = unit_of(note, folder, state)
        if unit is None or unit not in state.units.operators:
            return not os.path.lexists(state.tree.root / note.definition)
        return not state.effects.is_defined_for(unit, soc) and note.fingerprint != state.fingerprint(
            unit, soc
        )

    own = published_from(state.tree.root, root, published_operators(root, soc))
    return frozenset(folder for folder, note in own.items() if note.definition and is_deleted(folder, note))


def unconfigured_operators(state: TreeState, root: Path, plan: Plan) -> set[str]:
    """The folders of those that the sources define and the ops-info lacks.

    Somebody may have taken the limit out of cmake's cache without generating the ops-info again.
    """
    record = state.record
    if not (plan.complete and state.units.operators) or (record and not record.cache.get(LIMIT)):
        return set()
    declared = {
        state.units.unit_of(one.type, one.name) for one in OpsInfo(plan.tree, plan.soc, []).declarations
    }
    lacking = state.operators_for(plan.soc) - declared
    return {
        folder
        for folder, one in published_operators(root, plan.soc).items()
        if unit_of(one.origin, folder, state) in lacking
    }
