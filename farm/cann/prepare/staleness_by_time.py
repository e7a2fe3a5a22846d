"""What can be told of a tree without a record of how it was prepared: mostly from the times of its files."""

import os
from collections.abc import Iterator
from functools import cache, cached_property

from farm.cann.plan.plan import Plan
from farm.cann.prepare.awk import script_that_awk_fails
from farm.cann.prepare.host_objects import HostObjects
from farm.cann.prepare.repository import Role, is_header, role_of
from farm.cann.prepare.state import TreeState
from farm.system.files import FileStamp, Stamp, is_newer, read_file, stamp


class FileTimes:
    def __init__(self, state: TreeState) -> None:
        self._state, self._tree, self._files = state, state.tree, state.files

    def newer_than(self, product: Stamp) -> list[str]:
        return sorted(
            path for path in self._state.effects.host_files if is_newer(self._files.stamp(path), product)
        )

    def is_missed_by_make(self, path: str, library: FileStamp) -> bool:
        """For a source that is newer than the library, but may have come with an old time."""
        mark = self._files.stamp(path)
        return mark is not None and mark.mtime <= library.mtime and path in self._ever_compiled

    def is_left_out_by_cmake(self, path: str) -> bool:
        """Whether cmake saw it when it last configured, and is not compiled, as with another chip's code."""
        configured = stamp(self._tree.build / "CMakeFiles/cmake.check_cache")
        was_there = configured is not None and not is_newer(self._files.stamp(path), configured)
        return was_there and bool(self._ever_compiled) and path not in self._ever_compiled

    def deleted_since(self, library: FileStamp) -> Iterator[str]:
        """Deleting a file changes its folder's time. Lists of what was compiled can be long out of date."""
        if not any(is_newer(self._files.stamp(folder), library) for folder in self._folders):
            return
        for path in self._ever_compiled:
            is_source = role_of(path) is Role.LIBRARY or is_header(path)
            is_outside = path.startswith("../") and os.path.dirname(path) not in self._folders
            if (
                not is_source
                or is_outside
                or path.startswith(f"{self._tree.build_name}/")
                or self._files.stamp(path)
            ):
                continue
            nearest_folder = next(filter(None, map(stamp, (self._tree.root / path).parents)))
            if is_newer(nearest_folder, library):
                yield path

    @cached_property
    def _folders(self) -> set[str]:
        parents = {path.rpartition("/")[0] for path in self._files.listing.files}
        folders = {folder[:end] for folder in parents for end, one in enumerate(f"{folder}/") if one == "/"}
        # One that has lost its last file is not listed.
        tops = [folder for folder in folders if "/op_" not in folder]
        return folders | {f"{top}/{part}" for top in tops for part in ("op_host", "src")}

    @cached_property
    def _ever_compiled(self) -> set[str]:
        return HostObjects(self._tree).ever_read()


def deleted_operators(state: TreeState, plan: Plan) -> Iterator[str]:
    folders = state.originals.operator_folders
    if folders and state.can_generate and not state.tree.is_on("MODULE_EXT"):
        for operator in plan.operators:
            copy = state.tree.tbe / "ascendc" / operator.name
            if operator.name not in folders and copy.is_dir():
                yield f"The operator {operator.name} was deleted, but {copy} is still there."


def lost_options(state: TreeState, plan: Plan) -> Iterator[str]:
    if not state.can_generate:
        return
    failed_script = cache(lambda: script_that_awk_fails(state))
    for operator in plan.operators:
        options = state.effects.options.compile_options(operator.type, plan.soc)
        is_lost = options and not any(os.fsencode(one) in read_file(operator.script) for one in options)
        if is_lost and failed_script():
            yield f"{operator.script} lacks its compile options, because {failed_script()} needs GNU awk."
