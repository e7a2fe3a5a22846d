"""The note that an output root keeps of each operator, and whether the tree still gives those kernels."""

import contextlib
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, ValidationError

from farm.action import InnerPath, digest_of
from farm.cann.plan.ops_info import OpsInfo
from farm.cann.plan.plan import Operator, Plan
from farm.cann.prepare.repository import Role
from farm.cann.prepare.state import TreeState
from farm.cann.tree import LIMIT
from farm.system.files import as_text


class Origin(NamedTuple):
    """What a build knows of an operator when it reads the tree. `Provenance` explains each."""

    sources: str
    fingerprint: str = ""
    definition: str = ""
    is_partial: bool = False


class Provenance(BaseModel):
    version: Literal[1] = 1
    type: str
    list_name: InnerPath
    # Relative to the root, so that it still holds when a tree is moved with its output.
    tree: str
    # The digest of the sources that it was built from.
    sources: str
    # That of all the files that users edit and that can change it. Empty if it was built from a stale tree.
    fingerprint: str = ""
    # The file in the tree that defined it.
    definition: str = ""
    # The debugging flags that it was built with.
    flags: list[str] = []
    # It lacks some of its kernels or tiling keys.
    is_partial: bool = False

    def unit_in(self, state: TreeState, folder: str) -> str | None:
        return state.units.unit_of(self.type, state.tree.profile.operator_name(folder))


def notes_folder(root: Path, soc: str) -> Path:
    return root / ".farm/published" / soc


def read_provenance(root: Path, soc: str) -> dict[str, Provenance]:
    """By the operator's folder. A damaged note counts as none, and is rewritten when its operator is."""
    notes = {}
    for path in notes_folder(root, soc).glob("[!.]*.json"):
        with contextlib.suppress(ValidationError):
            notes[path.stem] = Provenance.model_validate_json(path.read_bytes())
    return notes


def tree_from(root: Path, tree: Path) -> str:
    return as_text(os.path.relpath(tree.resolve(), root.resolve()))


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
    note: Provenance, state: TreeState, unit: str, soc: str, flags: Mapping[str, str]
) -> str | None:
    if note.is_partial:
        return "only a part of it"
    if note.flags and note.flags != noted_flags(flags):
        return f"kernels that were built with {' '.join(note.flags)}"
    return None if note.fingerprint == state.fingerprint(unit, soc) else "kernels from other sources"


def deleted_operators(state: TreeState, root: Path, soc: str) -> frozenset[str]:
    """The folders of those that the sources no longer define. To be merely not configured is not enough."""

    def is_deleted(folder: str, note: Provenance) -> bool:
        unit = note.unit_in(state, folder)
        if unit is None or unit not in state.units.operators:
            return not os.path.lexists(state.tree.root / note.definition)
        return not state.effects.is_defined_for(unit, soc) and note.fingerprint != state.fingerprint(
            unit, soc
        )

    tree, notes = tree_from(root, state.tree.root), read_provenance(root, soc)
    own = {folder: note for folder, note in notes.items() if note.tree == tree and note.definition}
    return frozenset(folder for folder, note in own.items() if is_deleted(folder, note))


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
        for folder, note in read_provenance(root, plan.soc).items()
        if note.unit_in(state, folder) in lacking
    }


def shipping_warnings(notes: Iterable[Provenance]) -> list[str]:
    """Warnings of the kernels that should not be shipped."""
    by_flaw = defaultdict(list)
    for note in notes:
        if note.is_partial or note.flags:
            flaw = "are only a part" if note.is_partial else f"were built with {' '.join(note.flags)}"
            by_flaw[flaw].append(note.type)
    return [
        f"The kernels of {', '.join(sorted(types))} {flaw}. Build them again before you ship them."
        for flaw, types in by_flaw.items()
    ]
