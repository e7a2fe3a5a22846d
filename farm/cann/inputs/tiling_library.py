"""The tiling library and its companions, which the compiler finds through its environment."""

import os
import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from farm.action import SANDBOX, File
from farm.cann.inputs.paths import path_within
from farm.cann.tree import Tree
from farm.errors import InputError
from farm.store.snapshot import Snapshot

CUSTOM_LIBRARY = "op_impl/ai_core/tbe/op_tiling/liboptiling.so"
BUILT_IN_FOLDER = "op_impl/built-in/ai_core/tbe/op_tiling/lib/linux"
BUILT_IN_LIBRARIES = ("liboptiling.so", "libopmaster_ct.so")
# The compiler also looks in these, relative to the build folder, from the place of the script.
NEAR_SCRIPTS = (f"tbe/customize/{CUSTOM_LIBRARY}", "op_tiling/liboptiling.so")


@dataclass(frozen=True)
class TilingLibrary:
    watched: dict[str, str] = field(default_factory=dict)
    files: dict[str, File] = field(default_factory=dict)
    # LD_LIBRARY_PATH is to be appended to the worker's own.
    env: dict[str, str] = field(default_factory=dict)


# By variable. Lists, since a folder's name can have the colon that would join them.
SearchPaths = Mapping[str, Sequence[Path]]


def tiling_library(
    tree: Tree, soc: str, snapshot: Snapshot, paths: SearchPaths | None = None
) -> TilingLibrary:
    """What a sandbox needs, by the tree's profile or else by the variables of a caller of the compiler."""
    variables = _usual_variables(tree) if paths is None else paths
    layout = _Layout(tree, soc, snapshot)
    for number, folder in enumerate(_folders(variables, "ASCEND_CUSTOM_OPP_PATH")):
        layout.add_custom(folder, path_within(folder, tree.root) or f"custom_opp/{number}")
    # Outside the tree, these two name parts of the toolkit, of which a worker has its own.
    for folder in _folders(variables, "ASCEND_OPP_PATH"):
        if inside := path_within(folder, tree.build):
            layout.add_opp(folder, f"{layout.build}/{inside}")
    for folder in _folders(variables, "LD_LIBRARY_PATH"):
        if inside := path_within(folder, tree.build):
            layout.add_dependencies(folder, os.path.normpath(f"{layout.build}/{inside}"))
    for path in NEAR_SCRIPTS:
        layout.watch_if_present(tree.build / path, f"{layout.build}/{path}")
    return layout.library


def _usual_variables(tree: Tree) -> SearchPaths:
    if tree.profile.library_layout == "custom":
        return {"ASCEND_CUSTOM_OPP_PATH": [tree.build]}
    return {
        "ASCEND_OPP_PATH": [tree.build / "opp"],
        "LD_LIBRARY_PATH": [tree.build / "common/stub/op_tiling"],
    }


def _folders(variables: SearchPaths, name: str) -> list[Path]:
    return list(dict.fromkeys(variables.get(name, ())))


class _Layout:
    def __init__(self, tree: Tree, soc: str, snapshot: Snapshot) -> None:
        self.library = TilingLibrary()
        self.build = str(tree.build.relative_to(tree.root))
        self._tree = tree
        self._snapshot = snapshot
        self._store = f"op_impl/ai_core/tbe/config/{soc}/aic-{soc}-ops-info.json"
        self._digests: dict[str, str] = {}

    def add_custom(self, folder: Path, inside: str) -> None:
        if inside == self.build:
            self._watch_own(folder / CUSTOM_LIBRARY, f"{inside}/{CUSTOM_LIBRARY}")
        self._add_vendor(folder, inside)
        if any(path.startswith(f"{inside}/") for path in (*self.library.watched, *self.library.files)):
            self._append("ASCEND_CUSTOM_OPP_PATH", inside)

    def add_opp(self, folder: Path, inside: str) -> None:
        arch = platform.machine()
        for name in BUILT_IN_LIBRARIES:
            path = f"{BUILT_IN_FOLDER}/{arch}/{name}"
            self._watch_own(folder / path, f"{inside}/{path}")
        scene = f"os=linux\nos_version=\narch={arch}\n"
        self.library.files[f"{inside}/scene.info"] = File(digest=self._snapshot.add(scene.encode()))
        for path in ("scene.info", "vendors/config.ini", f"built-in/{self._store}"):
            self._add_if_present(folder / path, f"{inside}/{path}")
        for vendor in sorted(folder.glob("vendors/*")):
            self._add_vendor(vendor, f"{inside}/vendors/{vendor.name}")
        self._append("ASCEND_OPP_PATH", inside)

    def add_dependencies(self, folder: Path, inside: str) -> None:
        libraries = sorted(folder.glob("*.so*"))
        for path in libraries:
            self.watch_if_present(path, f"{inside}/{path.name}")
        if libraries:
            self._append("LD_LIBRARY_PATH", inside)

    def watch_if_present(self, path: Path, inside: str) -> None:
        if inside not in self.library.watched and os.path.lexists(path) and not path.is_dir():
            self.library.watched[inside] = self._digest(path)

    def _add_vendor(self, folder: Path, inside: str) -> None:
        self.watch_if_present(folder / CUSTOM_LIBRARY, f"{inside}/{CUSTOM_LIBRARY}")
        self._add_if_present(folder / self._store, f"{inside}/{self._store}")

    def _add_if_present(self, path: Path, inside: str) -> None:
        if path.is_file():
            self.library.files[inside] = File(digest=self._digest(path))

    def _watch_own(self, link: Path, inside: str) -> None:
        own = self._tree.library
        # The links are absolute, so in a tree that was moved or copied they name the old tree's library.
        means_own = link.is_symlink() and link.readlink().name == own.name and own.exists()
        self.library.watched[inside] = self._digest(own if means_own or not os.path.lexists(link) else link)

    def _digest(self, path: Path) -> str:
        real = os.path.realpath(path)
        if not os.path.exists(real):
            state = f"is a link to {real}, which is missing" if path.is_symlink() else "is missing"
            raise InputError(
                f"The tiling library {path} {state}. Without it the compiler silently builds wrong kernels. "
                f"Build the cmake target ophost_{self._tree.project}, as `farm submit --prepare` does."
            )
        if real not in self._digests:
            self._digests[real] = self._snapshot.add_file(real).digest
        return self._digests[real]

    def _append(self, name: str, inside: str) -> None:
        if ":" in inside:
            raise InputError(f"{name} cannot name {inside}, which has a colon. Rename that folder.")
        self.library.env[name] = ":".join(filter(None, [self.library.env.get(name), f"{SANDBOX}/{inside}"]))
