"""The tiling library and its companions, which the compiler finds through its environment."""

import os
import platform
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from farm.action import SANDBOX, File
from farm.cann.inputs.caller import Caller, is_on_every_host
from farm.cann.inputs.paths import path_within
from farm.cann.tree import Tree
from farm.errors import InputError
from farm.store.snapshot import Snapshot
from farm.system.content import Content, pieces_of

CUSTOM_LIBRARY = "op_impl/ai_core/tbe/op_tiling/liboptiling.so"
BUILT_IN_FOLDER = "op_impl/built-in/ai_core/tbe/op_tiling/lib/linux"
BUILT_IN_LIBRARIES = ("liboptiling.so", "libopmaster_ct.so")
# The compiler also looks in these, from the folder of the script.
NEAR_SCRIPT = (f"../customize/{CUSTOM_LIBRARY}", "../../op_tiling/liboptiling.so")
_END_OF_LIBRARY_NAME = re.compile(rb"\.so(?:\.\d+)*\0")
MAX_NAME_BYTES = 255


@dataclass(frozen=True)
class TilingLibrary:
    watched: dict[str, str] = field(default_factory=dict)
    files: dict[str, File] = field(default_factory=dict)
    # LD_LIBRARY_PATH is to be appended to the worker's own.
    env: dict[str, str] = field(default_factory=dict)


def tiling_library(
    tree: Tree | None,
    soc: str,
    snapshot: Snapshot,
    caller: Caller | None = None,
    toolkit_home: Path | None = None,
) -> TilingLibrary:
    """What a caller's variables lead to. If that is no library, a tree has its own, and others have none."""
    if caller:
        layout = _Layout(tree, soc, snapshot, follows_links=True)
        layout.add_callers(caller, toolkit_home)
        if layout.library.watched or tree is None:
            layout.add_dependencies_from(caller, toolkit_home)
            return layout.library
    assert tree
    layout = _Layout(tree, soc, snapshot, follows_links=False)
    if tree.profile.library_layout == "custom":
        layout.add_custom(tree.build, layout.in_build(tree.build))
    else:
        opp, stubs = tree.build / "opp", tree.build / "common/stub/op_tiling"
        layout.add_opp(opp, layout.in_build(opp))
        layout.add_dependencies(stubs.glob("*.so*"), layout.in_build(stubs))
    return layout.library


def is_projects_opp(folder: Path, tree: Tree | None, toolkit_home: Path | None) -> bool:
    """Whether ASCEND_OPP_PATH names a folder that a build has made, as in ops-nn, and not a toolkit's."""
    if tree and path_within(folder, tree.build):
        return True
    return os.path.isdir(folder / BUILT_IN_FOLDER) and not is_on_every_host(folder, toolkit_home)


def _libraries_named(library: Content) -> frozenset[str]:
    """Among a library's strings are the names of all that it links to or loads."""
    names, data = set(), b""
    for piece in pieces_of(library):
        # A name may lie across two pieces.
        data = data[-MAX_NAME_BYTES:].rpartition(b"\0")[2] + piece
        for end in (found.end() - 1 for found in _END_OF_LIBRARY_NAME.finditer(data)):
            names.add(os.fsdecode(data[max(0, end - MAX_NAME_BYTES) : end].rpartition(b"\0")[2]))
    return frozenset(names)


class _Layout:
    def __init__(self, tree: Tree | None, soc: str, snapshot: Snapshot, *, follows_links: bool) -> None:
        self.library = TilingLibrary()
        self._tree, self._snapshot, self._follows_links = tree, snapshot, follows_links
        self._store = f"op_impl/ai_core/tbe/config/{soc}/aic-{soc}-ops-info.json"
        # By real path.
        self._digests: dict[str, str] = {}

    def in_build(self, folder: Path) -> str:
        """Its place in the sandbox if it is within the tree's cmake folder, or else nothing."""
        if self._tree and (inside := path_within(folder, self._tree.build)):
            return os.path.normpath(f"{self._tree.build_name}/{inside}")
        return ""

    def add_callers(self, caller: Caller, toolkit_home: Path | None) -> None:
        for number, folder in enumerate(caller.folders("ASCEND_CUSTOM_OPP_PATH")):
            in_tree = self._tree and path_within(folder, self._tree.root)
            self.add_custom(folder, in_tree or f"custom_opp/{number}")
        for folder in caller.folders("ASCEND_OPP_PATH"):
            if is_projects_opp(folder, self._tree, toolkit_home):
                self.add_opp(folder, self.in_build(folder) or "opp")

    def add_dependencies_from(self, caller: Caller, toolkit_home: Path | None) -> None:
        """Projects put their cmake folder on the path, where unrelated libraries are still being linked."""
        workers_own = caller.worker_variables.get("LD_LIBRARY_PATH", "").split(":")
        others: dict[str, Path] = {}
        for folder in caller.folders("LD_LIBRARY_PATH"):
            if inside := self.in_build(folder):
                self.add_dependencies(folder.glob("*.so*"), inside)
            elif str(folder) not in workers_own and not is_on_every_host(folder, toolkit_home):
                others = {path.name: path for path in folder.glob("*.so*")} | others
        while others:
            digests = set(self.library.watched.values())
            named = {name for digest in digests for name in self._snapshot.scanned(digest, _libraries_named)}
            if not (needed := [others.pop(name) for name in named & others.keys()]):
                break
            # A library also has its own name.
            self.add_dependencies((p for p in needed if os.path.realpath(p) not in self._digests), "lib")

    def add_custom(self, folder: Path, inside: str) -> None:
        if self._tree and inside == self._tree.build_name:
            self._watch_own(folder / CUSTOM_LIBRARY, f"{inside}/{CUSTOM_LIBRARY}")
        self._add_vendor(folder, inside)
        if any(path.startswith(f"{inside}/") for path in (*self.library.watched, *self.library.files)):
            self._append("ASCEND_CUSTOM_OPP_PATH", inside)

    def add_opp(self, folder: Path, inside: str) -> None:
        watch = self._watch_own if self.in_build(folder) else self._watch_if_present
        arch = platform.machine()
        for name in BUILT_IN_LIBRARIES:
            path = f"{BUILT_IN_FOLDER}/{arch}/{name}"
            watch(folder / path, f"{inside}/{path}")
        scene = f"os=linux\nos_version=\narch={arch}\n"
        self.library.files[f"{inside}/scene.info"] = File(digest=self._snapshot.add(scene.encode()))
        for path in ("scene.info", "vendors/config.ini", f"built-in/{self._store}"):
            self._add_if_present(folder / path, f"{inside}/{path}")
        for vendor in sorted(folder.glob("vendors/*")):
            self._add_vendor(vendor, f"{inside}/vendors/{vendor.name}")
        self._append("ASCEND_OPP_PATH", inside)

    def add_dependencies(self, libraries: Iterable[Path], inside: str) -> None:
        for path in sorted(libraries):
            self._watch_if_present(path, f"{inside}/{path.name}")
            self._append("LD_LIBRARY_PATH", inside)

    def _watch_if_present(self, path: Path, inside: str) -> None:
        if inside not in self.library.watched and os.path.lexists(path) and not path.is_dir():
            self.library.watched[inside] = self._digest(path)

    def _add_vendor(self, folder: Path, inside: str) -> None:
        self._watch_if_present(folder / CUSTOM_LIBRARY, f"{inside}/{CUSTOM_LIBRARY}")
        self._add_if_present(folder / self._store, f"{inside}/{self._store}")

    def _add_if_present(self, path: Path, inside: str) -> None:
        if path.is_file():
            self.library.files[inside] = File(digest=self._digest(path))

    def _watch_own(self, link: Path, inside: str) -> None:
        assert self._tree
        own = self._tree.library
        # The links are absolute, so in a tree that was moved or copied they name the old tree's library.
        means_own = link.is_symlink() and link.readlink().name == own.name and own.exists()
        is_followed = self._follows_links and link.exists()
        is_own = not is_followed and (means_own or not os.path.lexists(link))
        self.library.watched[inside] = self._digest(own if is_own else link)

    def _digest(self, path: Path) -> str:
        real = os.path.realpath(path)
        if not os.path.exists(real):
            state = f"is a link to {real}, which is missing" if path.is_symlink() else "is missing"
            fix = "Build it before the kernels."
            if self._tree:
                fix = f"Build the cmake target ophost_{self._tree.project}, as `farm submit --prepare` does."
            raise InputError(
                f"The tiling library {path} {state}. Without it the compiler silently builds wrong kernels. "
                + fix
            )
        if real not in self._digests:
            self._digests[real] = self._snapshot.add_file(real).digest
        return self._digests[real]

    def _append(self, name: str, inside: str) -> None:
        if ":" in inside:
            raise InputError(f"{name} cannot name {inside}, which has a colon. Rename that folder.")
        folders = [*self.library.env.get(name, "").split(":"), f"{SANDBOX}/{inside}"]
        self.library.env[name] = ":".join(filter(None, dict.fromkeys(folders)))
