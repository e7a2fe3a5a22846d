"""The files of an operator repository that preparing reads, and the part that each plays."""

import os
import re
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from pathlib import Path

from farm.cann.tree import BINARY_CONFIG, CMAKE_LISTS, Tree
from farm.system.files import Stamp, stamp

OPTIONS_FILE = f"{BINARY_CONFIG}/ascendc_config.json"
# What cmake copies to ascendc/ besides each operator's op_kernel: the repository, and the folder in it.
SHARED_FOLDERS = {
    "inc": ("", "common/inc/op_kernel"),
    "common/cmct": ("", "matmul/common/cmct"),
    "common/atvoss": ("opbase", "pkg_inc/op_common/atvoss"),
    "common/op_kernel": ("opbase", "include/op_common/op_kernel"),
    "common/blaze": ("ops-tensor", "include/blaze"),
    **{
        f"common/tensor_api/{side}/{api}": ("tensor_api", f"{side}/{api}")
        for side in ("impl", "include")
        for api in ("tensor_api", "c_api")
    },
}
# Nothing in these reaches a kernel or the tiling library.
_UNUSED_FOLDERS = {
    *("build", "build_out", "docs", "examples", "experimental", "tests", "third_party", "torch_extension"),
    "op_kernel_aicpu",
}
# These make other libraries, but tiling code may include their headers.
_HEADER_FOLDERS = {"framework", "op_api", "op_graph"}
_COPIED = tuple(f"{folder}/" for _, folder in SHARED_FOLDERS.values())
_OPERATOR_PARTS = ("op_kernel", "op_host", "op_tiling")
_IGNORED = re.compile(r"[.#].*|__pycache__|.*(?:~|\.md|\.bak|\.orig|\.rej|\.pyc)")
_DEFINITION = re.compile(r"_def(?:_\w+)?\.cpp$")
_GENERATOR = re.compile(r"cmake/.*|scripts/(?:(?:util|kernel)/.*\.(?:py|sh)|[^/]*\.py)")
_OPBASE_HOST_CODE = ("src/op_common", "include/op_common", "pkg_inc/op_common")


class Role(Enum):
    # cmake copies these two under build/tbe.
    KERNEL = auto()
    CONFIG = auto()
    # It makes the ops-info, the scripts and some binary JSON files from these two.
    DEFINITION = auto()
    RULE = auto()
    LIBRARY = auto()
    # It matters only if a definition or the library includes it.
    HEADER = auto()


def role_of(path: str) -> Role | None:
    """`path` is relative to the tree's root."""
    *folders, name = path.split("/")
    if _HEADER_FOLDERS.intersection(folders) and "op_kernel" not in folders:
        return Role.HEADER if is_header(name) else None
    if name == CMAKE_LISTS or name.endswith(".cmake") or _GENERATOR.fullmatch(path):
        return Role.RULE
    if "op_kernel" in folders or any(folder in path for folder in _COPIED):
        return Role.KERNEL
    if "op_host/config/" in path:
        return Role.CONFIG
    if _DEFINITION.search(name) or path == OPTIONS_FILE:
        return Role.DEFINITION
    return Role.LIBRARY if {"op_host", "op_tiling", "common", "op_common"}.intersection(folders) else None


def is_header(path: str) -> bool:
    return path.endswith((".h", ".hpp", ".inc"))


def is_in_opbase(path: str) -> bool:
    return any(f"/{part}/" in path for part in _OPBASE_HOST_CODE)


def operator_names(tree: Tree, path: str) -> set[str]:
    """The operators that a source belongs to. A shared source belongs to none."""
    *folders, name = path.split("/")
    parts = [at for at, folder in enumerate(folders) if at and folder in _OPERATOR_PARTS]
    if parts:
        return {folders[parts[0] - 1], *([_DEFINITION.sub("", name)] if _DEFINITION.search(name) else [])}
    is_operators = folders and (tree.root.joinpath(*folders) / "op_host").is_dir()
    return {folders[-1]} if is_operators else set()


def list_sources(tree: Tree) -> dict[str, Stamp]:
    """By path relative to the tree's root."""
    found: dict[str, Stamp] = {}
    pending = [(str(tree.root), "")]
    if opbase := dependency(tree, "opbase"):
        pending += [
            (f"{opbase}/{part}", f"{os.path.relpath(opbase, tree.root)}/{part}/")
            for part in _OPBASE_HOST_CODE
        ]
    entered: set[str] = set()
    while pending:
        folder, prefix = pending.pop()
        listed = entries(folder)
        if prefix and any(entry.name == "CMakeCache.txt" for entry in listed):
            continue
        for entry in source_folders(tree, folder, listed):
            if not entry.is_symlink() or _is_new(os.path.realpath(entry), entered):
                pending.append((entry.path, f"{prefix}{entry.name}/"))
        files = (entry for entry in listed if not is_ignored(entry.name) and not os.path.isdir(entry))
        found |= {prefix + entry.name: stamp(entry.path) for entry in files if role_of(prefix + entry.name)}
    return found


def source_folders(tree: Tree, folder: str, listed: Iterable[os.DirEntry[str]]) -> Iterator[os.DirEntry[str]]:
    """Those of a folder's entries that cmake may go into."""
    unused = _unused_at_the_top(tree) if folder == str(tree.root) else _UNUSED_FOLDERS
    if folder == f"{tree.root}/cmake":
        # Its third_party has the versions of the repositories that cmake downloads.
        unused = set()
    return (e for e in listed if e.name not in unused and not is_ignored(e.name) and os.path.isdir(e))


def is_unused(tree: Tree, path: str) -> bool:
    """Whether preparing ignores a path, which starts at the tree's root. A folder's ends in a slash."""
    if is_in_opbase(path) or path.startswith("cmake/"):
        return is_ignored(os.path.basename(path))
    *folders, name = (part for part in path.split("/") if part != "..")
    is_skipped = _unused_at_the_top(tree).intersection(folders[:1]) or _UNUSED_FOLDERS.intersection(
        folders[1:]
    )
    is_other_librarys = _HEADER_FOLDERS.intersection(folders) and not role_of(path)
    return any(map(is_ignored, (*folders, name))) or bool(is_skipped or is_other_librarys)


def _unused_at_the_top(tree: Tree) -> set[str]:
    optional = {"experimental": "ENABLE_EXPERIMENTAL", "examples": "ASCEND_OP_NAME"}
    return _UNUSED_FOLDERS - {name for name, option in optional.items() if tree.is_on(option)}


def dependency(tree: Tree, name: str) -> Path | None:
    """Another repository that cmake takes files from, looked for as cmake does."""
    downloads = tree.root / (tree.cache.get("CANN_3RD_LIB_PATH") or "third_party")
    beside = tree.root.parent / "ops-tensor"
    places: dict[str, list[str | Path | None]] = {
        "opbase": [
            tree.cache.get("OPBASE_SOURCE_PATH"),
            tree.root.parent.parent / "ops-base",
            downloads / "opbase",
        ],
        "ops-tensor": [beside, downloads / "ops-tensor"],
        # With a checkout of ops-tensor beside the tree, the toolkit's own are copied.
        "tensor_api": [] if beside.exists() else [downloads / "ops-tensor/include/tensor_api"],
    }
    return next(
        (tree.root / place for place in places[name] if place and os.path.isdir(tree.root / place)), None
    )


def is_ignored(name: str) -> bool:
    """Documents, and what editors and tools leave beside a source."""
    return bool(_IGNORED.fullmatch(name))


def entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:
        return []


def _is_new(folder: str, entered: set[str]) -> bool:
    is_new = folder not in entered
    entered.add(folder)
    return is_new
