"""An operator tree: where things are in it, how cmake has configured it, and how the repositories differ."""

import glob
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

from farm.cann.parsing import read_text
from farm.errors import InputError, suggestion

CMAKE_CACHE = "build/CMakeCache.txt"
CMAKE_LISTS = "CMakeLists.txt"
BINARY_CONFIG = "scripts/kernel/binary_config"
# The cmake options that limit a tree to some operators' folders. ops-nn needs both.
LIMIT, NEEDED = "ASCEND_OP_NAME", "ASCEND_COMPILE_OPS"
_CACHE_ENTRY = re.compile(r"^[ \t]*([^\s#/:][^:=\n]*):\w+[ \t]*=(.*)", re.MULTILINE)
_PROJECT_CALL = re.compile(r"^\s*project\s*\(", re.MULTILINE | re.IGNORECASE)
_PROJECT_NAME = re.compile(r"^\s*project\s*\(\s*(?:\$\{(\w+)\}|(\w+))", re.MULTILINE | re.IGNORECASE)
_FALSE = re.compile(r"|0|OFF|NO|FALSE|N|IGNORE|(.*-)?NOTFOUND", re.IGNORECASE)


@dataclass(frozen=True)
class Profile:
    name: str
    library_layout: Literal["custom", "opp"] = "custom"
    reads_kernel_options: bool = True
    # Its targets race with each other when they write the command lists.
    writes_commands_serially: bool = True
    op_file_suffixes: tuple[str, ...] = ("_apt",)
    respelt_names: Mapping[str, str] = field(default_factory=dict, hash=False)
    folder_follows_name: bool = False
    lists_that_follow_name: frozenset[str] = frozenset()
    # With these cmake options on, it has no target for the tiling library.
    hide_the_library: tuple[str, ...] = ()
    # Without this one, it fails to configure if none of the chosen operators has a graph plugin.
    needed_for_a_limit: str = ""

    def operator_name(self, op_file: str) -> str:
        """The name of the operator's directory in the source tree."""
        for suffix in self.op_file_suffixes:
            op_file = op_file.removesuffix(suffix)
        return self.respelt_names.get(op_file, op_file)

    def folder(self, op_file: str) -> str:
        """The name of the output folder that holds the operator's kernels."""
        return self.operator_name(op_file) if self.folder_follows_name else op_file

    def list_name(self, op_file: str) -> str:
        name = self.operator_name(op_file)
        return name if name in self.lists_that_follow_name else op_file


PROFILES: dict[str, Profile] = {
    "math": Profile("math", writes_commands_serially=False, needed_for_a_limit="ENABLE_CUSTOM"),
    "nn": Profile(
        "nn",
        library_layout="opp",
        op_file_suffixes=("_apt", "_910b"),
        respelt_names={"dynamic_rnn_v2": "dynamic_rnnv2"},
        folder_follows_name=True,
        lists_that_follow_name=frozenset({"embedding_bag"}),
        hide_the_library=("ENABLE_CUSTOM", "ENABLE_PACKAGE"),
    ),
    "cv": Profile("cv", reads_kernel_options=False),
}


def choose_profile(project: str, requested: str | None) -> Profile:
    """The requested profile, else the project's own. A project that has none builds as ops-math does."""
    if requested is None:
        return PROFILES.get(project, PROFILES["math"])
    if requested.lower() not in PROFILES:
        raise InputError(
            f"There is no profile named {requested!r}; the profiles are {', '.join(PROFILES)}."
            + suggestion(requested, PROFILES)
        )
    return PROFILES[requested.lower()]


@dataclass(frozen=True)
class Tree:
    root: Path
    project: str
    profile: Profile
    # The entries of CMakeCache.txt.
    cache: Mapping[str, str] = field(default_factory=dict, compare=False)
    # Only a call of the compiler can come from another cmake folder.
    build_name: str = "build"

    @property
    def build(self) -> Path:
        return self.root / self.build_name

    @property
    def tbe(self) -> Path:
        return self.build / "tbe"

    @property
    def library(self) -> Path:
        return self.build / f"libophost_{self.project}.so"

    @property
    def former_root(self) -> str | None:
        """Where it was configured, if it has been moved or copied since."""
        former = self.cache.get("CMAKE_HOME_DIRECTORY")
        return former if former and os.path.realpath(former) != str(self.root) else None

    @cached_property
    def limit(self) -> set[str]:
        """The folders that cmake is limited to, with their dependencies. It is empty for a whole tree."""
        options = (LIMIT, NEEDED, "NEED_COMPILE_OPS") if names_in(self.cache.get(LIMIT, "")) else ()
        return {name for option in options for name in names_in(self.cache.get(option, ""))}

    @property
    def is_whole(self) -> bool:
        return not (self.limit or self.is_on("ENABLE_EXPERIMENTAL"))

    def is_on(self, option: str) -> bool:
        return not _FALSE.fullmatch(self.cache.get(option, ""))

    def socs(self) -> list[str]:
        """The SOCs that have operators. cmake writes an ops-info file for each, configured or not."""
        files = (self.tbe / "config").glob("aic-*-ops-info.ini")
        return sorted(
            path.name.removeprefix("aic-").removesuffix("-ops-info.ini")
            for path in files
            if read_text(path, errors="replace").strip()
        )

    def configured_socs(self) -> list[str]:
        """The SOCs that cmake was given, whether or not they are prepared yet."""
        return list(dict.fromkeys(re.findall(r"\w+", self.cache.get("ASCEND_COMPUTE_UNIT", "").lower())))

    def operator_folders_in(self, pattern: str) -> set[str]:
        """Their names, at or below the folders of a glob. It starts at the tree or in the current folder."""
        folders = [
            start / path for start in (self.root, Path()) for path in glob.glob(pattern, root_dir=start)
        ]
        parts = (
            part for folder in folders for depth in range(3) for part in folder.glob("*/" * depth + "op_*")
        )
        return {part.parent.resolve().name for part in parts}

    def ops_info(self, soc: str) -> Path:
        return self.tbe / "config" / f"aic-{soc}-ops-info.ini"

    def commands_folder(self, soc: str) -> Path:
        """Where upstream's scripts list their compile commands."""
        return self.output_root(soc) / "opc_cmd"

    def output_root(self, soc: str) -> Path:
        return self.build / "binary" / soc / "bin"


def names_in(cmake_list: str) -> set[str]:
    return set(re.findall(r"[^;,\s]+", cmake_list))


def find_tree(start: Path, profile: str | None = None) -> Tree:
    """The tree at `start` or around it. It must be configured, but need not be prepared yet."""
    tree = open_tree(find_root(start), profile)
    if not (tree.root / CMAKE_CACHE).is_file():
        raise InputError(
            f"{start.resolve()} is not in a configured operator tree: {tree.root / CMAKE_CACHE} is missing. "
            "Name the tree with --tree, or run `farm prepare --soc <soc>` in it."
        )
    if not tree.project:
        raise InputError(f"{tree.root / CMAKE_CACHE} has no CMAKE_PROJECT_NAME line. Run `farm prepare`.")
    return tree


def tree_of_script(script: Path, profile: str | None) -> Tree | None:
    """None for the scripts of other projects, which lie anywhere but in `<cmake folder>/tbe/dynamic`."""
    if script.parent.parts[-2:] != ("tbe", "dynamic"):
        return None
    build = script.parents[2]
    tree = open_tree(build.parent, profile, build.name)
    return tree if tree.project else None


def find_root(start: Path) -> Path:
    """The nearest configured tree or operator repository; else the nearest cmake project; else `start`."""
    start = start.resolve()
    if not start.exists():
        raise InputError(f"{start} does not exist. Name an operator repository with --tree.")
    folders = (start, *start.parents)
    for root in folders:
        if (root / CMAKE_CACHE).is_file() or ((root / BINARY_CONFIG).is_dir() and is_cmake_project(root)):
            return root
    return next(filter(is_cmake_project, folders), start)


def open_tree(root: Path, profile: str | None = None, build_name: str = "build") -> Tree:
    """A tree that is not configured has no project."""
    file = root / build_name / os.path.basename(CMAKE_CACHE)
    text = read_text(file, errors="surrogateescape") if file.is_file() else ""
    cache = {name.strip(): value.strip() for name, value in _CACHE_ENTRY.findall(text)}
    project = cache.get("CMAKE_PROJECT_NAME", "")
    return Tree(root, project, choose_profile(project, profile), cache, build_name)


def declared_project(root: Path) -> str:
    """The name that configuring will give it, as far as its CMakeLists.txt says that plainly."""
    text = read_text(root / CMAKE_LISTS, errors="replace")
    variable, name = found.groups() if (found := _PROJECT_NAME.search(text)) else ("", "")
    value = re.search(rf"^\s*set\s*\(\s*{variable}\s+(\w+)", text, re.MULTILINE | re.IGNORECASE)
    return name or (value[1] if variable and value else "")


def is_cmake_project(folder: Path) -> bool:
    lists = folder / CMAKE_LISTS
    return lists.is_file() and bool(_PROJECT_CALL.search(read_text(lists, errors="replace")))
