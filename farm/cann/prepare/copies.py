"""Brings the copies under build/tbe up to date. cmake's targets would do the work of every operator."""

import os
import shutil
from collections.abc import Iterable, Iterator, Sequence, Set
from pathlib import Path

from farm.cann.prepare.originals import Mismatch
from farm.cann.prepare.repository import SHARED_TOPS, Role, copy_of, entries, role_of
from farm.cann.prepare.state import TreeState
from farm.cann.prepare.units import is_shared
from farm.errors import InputError
from farm.system.removal import remove_tree


def outdated_copies(state: TreeState, units: Set[str] | None, socs: Sequence[str]) -> list[Mismatch]:
    """Those that these units' kernels may read. `units` is None for all."""
    tree, originals = state.tree, state.originals
    present = {entry.name for entry in entries(f"{tree.tbe}/ascendc")} | set(SHARED_TOPS)
    read = {path for unit in units or () for path in state.effects.reads.of("kernels", unit)}
    if units is None:
        tops = present
    else:
        paths = {*read, *state.changes}
        tops = {*SHARED_TOPS, *units, *map(state.units.owner, paths)}
        tops |= {copy_of(path).partition("/")[0] for path in paths}
    found = [one for top in sorted(tops & present) for one in originals.mismatches_in(top)]
    found += (one for soc in socs for name in sorted(tops) for one in originals.config_mismatches(name, soc))
    # A kernel may include another operator's header without declaring it, as a whole tree has them all.
    for name in sorted({state.units.owner(path) for path in read if copy_of(path)} - present):
        folders = [] if is_shared(name) else originals.operator_folders.get(name, [])
        found += (
            Mismatch(tree.tbe / "ascendc" / name, Path(one, "op_kernel"), "added") for one in folders[:1]
        )
    return [one for one in found if not state.is_left_so_by_cmake(one)]


def changes_that_cmake_must_copy(state: TreeState) -> Iterator[str]:
    """farm does not know where a fork copies its own folders, nor which of two namesakes is copied."""
    if not (state.changes and state.record):
        return
    root, listed = state.tree.root, state.effects_of_changes.files.listing.files
    unknown = (root / path for path in state.record.unmatched)
    names = {file.name for path in unknown if path.exists() for file in (path, *path.rglob("*"))}
    folders = (
        {os.path.dirname(path) for path in listed if os.path.basename(path) in names} if names else set()
    )
    kernel_files = {copy_of(path): path for path in state.changes if role_of(path) is Role.KERNEL}
    yield from (path for path in state.changes if os.path.dirname(path) in folders)
    for other in listed:
        if (path := kernel_files.get(copy_of(other), other)) != other:
            yield path


def copy_again(mismatches: Iterable[Mismatch]) -> None:
    # What is in the way goes first, so that nothing is written through an old link.
    for copy, original, how in sorted(mismatches, key=lambda one: one.how == "added"):
        remove_generated(copy)
        if how == "deleted" or not os.path.lexists(original):
            continue
        copy.parent.mkdir(parents=True, exist_ok=True)
        if original.is_dir() and not original.is_symlink():
            shutil.copytree(original, copy, symlinks=True, copy_function=shutil.copy)
        else:
            shutil.copy(original, copy, follow_symlinks=False)


def remove_generated(path: Path) -> None:
    remove_tree(path)
    if os.path.lexists(path):
        raise InputError(f"Cannot delete {path}, which is out of date. Delete it, or change its owner.")
