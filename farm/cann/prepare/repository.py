"""The files of an operator repository that preparing can read, and the part that each plays."""

import os
import re
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from functools import cache
from pathlib import Path
from typing import NamedTuple

from farm.cann.tree import BINARY_CONFIG, CMAKE_LISTS, Tree

OPTIONS_FILE = f"{BINARY_CONFIG}/ascendc_config.json"
EXAMPLES, EXPERIMENTAL = "examples", "experimental"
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
SHARED_TOPS = ("common", "inc")
# cmake or pip has made a folder that has one of these.
MARKS_OF_MADE_FOLDERS = ("CMakeCache.txt", "pyvenv.cfg")
# These are not listed. A file there counts only if an include leads straight to it.
_UNLISTED_FOLDERS = {"build", "build_out", "docs", "example", EXAMPLES, EXPERIMENTAL, "tests", "third_party"}
# The sources in these make other libraries, so only their headers can matter.
_OTHER_LIBRARIES = {"framework", "op_api", "op_graph", "op_kernel_aicpu", "torch_extension"}
_IGNORED = re.compile(r"[.#].*|__pycache__|.*(?:~|\.md|\.bak|\.orig|\.rej|\.pyc)")
_DEFINITION = re.compile(r"_def(?:_\w+)?\.cpp$")
_GENERATOR = re.compile(r"cmake/.*|scripts/(?:(?:util|kernel)/.*\.(?:py|sh)|[^/]*\.py)")
_OPBASE_HOST_CODE = ("src/op_common", "include/op_common", "pkg_inc/op_common")
_COPIED_FROM_ELSEWHERE = [
    (f"/{path}/", place) for place, (_, path) in sorted(SHARED_FOLDERS.items(), key=lambda one: -len(one[0]))
]


class Role(Enum):
    """A header has none, unless it is copied. It matters only because something includes it."""

    # cmake copies these two under build/tbe.
    KERNEL = auto()
    CONFIG = auto()
    # It makes the ops-info, the scripts and some binary JSON files from these two.
    DEFINITION = auto()
    RULE = auto()
    # A source of the tiling library.
    LIBRARY = auto()


class Listing(NamedTuple):
    """Paths start at the tree's root."""

    files: list[str]
    # The files that are links, or that lie in a linked folder.
    linked: set[str]


@cache
def role_of(path: str) -> Role | None:
    """`path` starts at the tree's root."""
    folder, _, name = path.rpartition("/")
    if path == OPTIONS_FILE or _GENERATOR.fullmatch(path):
        return Role.RULE
    if not _holds_sources(folder):
        return None
    if name == CMAKE_LISTS or name.endswith(".cmake"):
        return Role.RULE
    if copied_to(folder):
        return Role.KERNEL
    if "op_host/config/" in path:
        return Role.CONFIG
    if _DEFINITION.search(name):
        return Role.DEFINITION
    return Role.LIBRARY if is_source(name) and "/" in path else None


@cache
def copied_to(folder: str) -> str:
    """The folder under build/tbe/ascendc that gets the copies of a folder's files, if any does."""
    inside = f"/{folder}/"
    for part, place in _COPIED_FROM_ELSEWHERE:
        if part in inside:
            return f"{place}/{inside.partition(part)[2]}".removesuffix("/")
    above, found, below = inside.partition("/op_kernel/")
    return f"{os.path.basename(above)}/{below}".removesuffix("/") if found else ""


def copy_of(path: str) -> str:
    """Its path under build/tbe/ascendc, or nothing."""
    folder, _, name = path.rpartition("/")
    return f"{place}/{name}" if (place := copied_to(folder)) else ""


@cache
def _holds_sources(folder: str) -> bool:
    parts = folder.split("/")
    if "op_kernel" in parts:
        parts = parts[: parts.index("op_kernel")]
    return parts[:1] != ["scripts"] and _OTHER_LIBRARIES.isdisjoint(parts)


def is_header(path: str) -> bool:
    return path.endswith((".h", ".hpp", ".hh", ".inc", ".inl"))


def may_be_read(path: str) -> bool:
    """Whether it is of a kind that preparing or compiling reads."""
    return bool(role_of(path)) or is_header(path)


def is_source(path: str) -> bool:
    return path.endswith((".c", ".cc", ".cpp", ".cxx"))


def defined_name(path: str) -> str:
    """The operator's name in that of a definition's file."""
    return _DEFINITION.sub("", os.path.basename(path))


def is_in_opbase(path: str) -> bool:
    return any(f"/{part}/" in path for part in _OPBASE_HOST_CODE)


def list_files(tree: Tree) -> Listing:
    """Those of the tree, and those that it takes from other repositories."""
    found = Listing([], set())
    others = [f"{home}/{part}" for home in [dependency(tree, "opbase")] if home for part in _OPBASE_HOST_CODE]
    for repository, part in SHARED_FOLDERS.values():
        if repository not in ("", "opbase") and (home := dependency(tree, repository)):
            others.append(f"{home}/{part}")
    # Other examples are projects of their own.
    others += (str(host.parent) for host in tree.root.glob(f"{EXAMPLES}/*/op_host"))
    pending = [(str(tree.root), "", False)]
    pending += ((folder, f"{os.path.relpath(folder, tree.root)}/", False) for folder in others)
    entered: set[str] = set()
    while pending:
        folder, prefix, is_linked = pending.pop()
        listed = [entry for entry in entries(folder) if not is_ignored(entry.name)]
        if prefix and any(entry.name in MARKS_OF_MADE_FOLDERS for entry in listed):
            continue
        unlisted = _unlisted_in(tree, folder)
        for entry in listed:
            path, linked = prefix + entry.name, is_linked or entry.is_symlink()
            if not _is_folder(entry):
                found.files.append(path)
                if linked:
                    found.linked.add(path)
            elif entry.name not in unlisted and (not entry.is_symlink() or _is_new(entry, entered)):
                pending.append((entry.path, f"{path}/", linked))
    return found


def source_folders(tree: Tree, folder: str, listed: Iterable[os.DirEntry[str]]) -> Iterator[os.DirEntry[str]]:
    """Those of a folder's entries that cmake may go into."""
    unlisted = _unlisted_in(tree, folder)
    return (e for e in listed if e.name not in unlisted and not is_ignored(e.name) and _is_folder(e))


def is_unused(tree: Tree, path: str) -> bool:
    """Whether only an include can make a file matter. A folder's path ends in a slash."""
    if is_in_opbase(path) or path.startswith("cmake/"):
        return is_ignored(os.path.basename(path))
    *folders, name = (part for part in path.split("/") if part != "..")
    is_example = folders[:1] == [EXAMPLES] and tree.root.joinpath(*folders[:2], "op_host").is_dir()
    is_unlisted = not is_example and not _unlisted_in(tree, str(tree.root)).isdisjoint(folders[:1])
    is_unlisted |= not _UNLISTED_FOLDERS.isdisjoint(folders[1:])
    is_other_librarys = _OTHER_LIBRARIES.intersection(folders) and not role_of(path)
    return any(map(is_ignored, (*folders, name))) or bool(is_unlisted or is_other_librarys)


def _unlisted_in(tree: Tree, folder: str) -> set[str]:
    root = str(tree.root)
    if folder == root and tree.is_on("ENABLE_EXPERIMENTAL"):
        return _UNLISTED_FOLDERS - {EXPERIMENTAL}
    # cmake/third_party has the versions of the repositories that cmake downloads.
    return set() if folder == f"{root}/cmake" else _UNLISTED_FOLDERS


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


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def _is_new(link: os.DirEntry[str], entered: set[str]) -> bool:
    is_new = (folder := os.path.realpath(link)) not in entered
    entered.add(folder)
    return is_new
