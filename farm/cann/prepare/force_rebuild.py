"""make goes by modification times. This makes it rebuild what is outdated in a way that those do not show."""

import contextlib
import os
from pathlib import Path

from farm.cann.prepare.copies import remove_generated
from farm.cann.prepare.host_objects import HostObjects
from farm.cann.prepare.record import PrepareRecord, saved_at
from farm.cann.prepare.repository import is_header
from farm.cann.prepare.state import TreeState
from farm.cann.tree import Tree
from farm.system.files import SECOND, modified_at, stamp


def remove_half_written(tree: Tree, objects: HostObjects) -> None:
    """A killed make cannot delete what it was making. That is still empty, or was written at the very end."""
    began, last = saved_at(tree), max(objects.times.values(), default=0)
    for path, written in objects.times.items():
        if written >= began and (written > last - SECOND or not os.path.getsize(path)):
            remove_generated(Path(path))
    remove_generated(tree.library)


def remove_outdated_objects(state: TreeState, objects: HostObjects) -> None:
    """An installer keeps its files' old times. And a new header may hide the one that was read."""
    headers = (path for path, how in state.changes.items() if how == "added" and is_header(path))
    new_names = {os.path.basename(path) for path in headers if path in state.effects.host_files}
    for path in objects.times:
        is_hidden = new_names and not new_names.isdisjoint(map(os.path.basename, objects.read_for(path)))
        if is_hidden or state.has_other_toolkit_than(stamp(path)):
            remove_generated(Path(path))


def touch_sources_with_old_times(state: TreeState, record: PrepareRecord, objects: HostObjects) -> list[str]:
    """Such as those from `cp -p`, `mv` or `tar`. Returns their paths.

    One that has its recorded contents again counts too, as make may have been run in between.
    """
    if state.tree.former_root:
        return []
    since = record.latest_change if record.sources else min(objects.times.values(), default=0)
    newest = max([modified_at(state.tree.library), *objects.times.values()])
    touched = []
    for path in state.effects.library_files:
        mark = state.files.stamp(path)
        if mark and mark.mtime <= newest and (path in state.changes or mark.ctime > max(since, mark.mtime)):
            with contextlib.suppress(FileNotFoundError):
                os.utime(state.tree.root / path)
            touched.append(path)
    return touched
