"""Looks at a tree afresh for each call, since a long command can change it at any time."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

from farm.action import File
from farm.cann.inputs.tiling_library import SearchPaths
from farm.cann.prepare.originals import Originals
from farm.cann.tree import Tree
from farm.coordinator.build import Build
from farm.kernels.steps import CompileOptions, KernelSteps
from farm.kernels.toolkit_choice import Choice
from farm.store.snapshot import Snapshot
from farm.system.files import Stamp, is_settled, stamp


class StampedSnapshot(Snapshot):
    """A build's snapshot, which reads a file again only when its stamp has changed."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._known: dict[str, tuple[Stamp, File]] = {}

    def add(self, data: bytes) -> str:
        return self._snapshot.add(data)

    def read(self, digest: str) -> bytes:
        return self._snapshot.read(digest)

    def __contains__(self, digest: str) -> bool:
        return digest in self._snapshot

    def add_file(self, path: Path | str) -> File:
        current, known = stamp(path), self._known.get(str(path))
        if known and known[0] == current:
            return known[1]
        settled, file = is_settled(current), self._snapshot.add_file(path)
        if current and settled:
            self._known[str(path)] = current, file
        return file


class Scans:
    def __init__(self, build: Build, toolkit: Choice, options: CompileOptions) -> None:
        self._settings, self._toolkit, self._options = build.settings, toolkit, options
        self._snapshot = StampedSnapshot(build.snapshot)
        # These only word logs, and finding them takes a walk over the whole tree.
        self._originals = cache(Originals)

    def fresh(self, tree: Tree, soc: str, variables: SearchPaths) -> KernelSteps:
        """Every include is resolved anew, so a header that now hides another is noticed too."""
        maker = self._maker(tree, soc, variables)
        if not (maker.library.watched and maker.library.env.keys() - {"LD_LIBRARY_PATH"}):
            # With no library at all, the compiler would silently build wrong kernels.
            maker = self._maker(tree, soc, None)
        maker.originals = self._originals(tree)
        return maker

    def _maker(self, tree: Tree, soc: str, variables: SearchPaths | None) -> KernelSteps:
        return KernelSteps(tree, soc, self._snapshot, self._settings, self._toolkit, self._options, variables)


def tiling_variables(variables: Mapping[str, str], cwd: Path) -> SearchPaths:
    """A caller's, with each folder absolute. The compiler does not split ASCEND_OPP_PATH."""
    paths = {
        name: variables.get(name, "").split(":") for name in ("ASCEND_CUSTOM_OPP_PATH", "LD_LIBRARY_PATH")
    }
    paths["ASCEND_OPP_PATH"] = [variables.get("ASCEND_OPP_PATH", "")]
    return {name: [cwd / folder for folder in folders if folder] for name, folders in paths.items()}
