"""Finds an operator tree and knows where things are in it."""

import re
from dataclasses import dataclass
from pathlib import Path

from farm.cann.profiles import Profile, choose_profile
from farm.cann.text import read_text
from farm.errors import InputError

_CMAKE_CACHE = "build/CMakeCache.txt"
_PROJECT_LINE = re.compile(r"^\s*CMAKE_PROJECT_NAME:\w+\s*=\s*(\S+)", re.MULTILINE)
_SOCS_LINE = re.compile(r"^\s*ASCEND_COMPUTE_UNIT:\w+\s*=(.*)", re.MULTILINE)


@dataclass(frozen=True)
class Tree:
    root: Path
    project: str
    profile: Profile

    @property
    def build(self) -> Path:
        return self.root / "build"

    @property
    def tbe(self) -> Path:
        return self.build / "tbe"

    def socs(self) -> list[str]:
        """The SOCs that the tree is prepared for. cmake leaves an empty ops-info file for the others."""
        files = (self.tbe / "config").glob("aic-*-ops-info.ini")
        return sorted(
            path.name.removeprefix("aic-").removesuffix("-ops-info.ini")
            for path in files
            if read_text(path, errors="replace").strip()
        )

    def configured_socs(self) -> list[str]:
        """The SOCs that cmake was given, whether or not they are prepared yet."""
        line = _SOCS_LINE.search(read_text(self.root / _CMAKE_CACHE, errors="replace"))
        return re.findall(r"\w+", line[1].lower()) if line else []

    def ops_info(self, soc: str) -> Path:
        return self.tbe / "config" / f"aic-{soc}-ops-info.ini"

    def output_root(self, soc: str) -> Path:
        return self.build / "binary" / soc / "bin"


def find_tree(start: Path, profile: str | None = None) -> Tree:
    """The tree at `start` or around it. It must be configured, but need not be prepared yet."""
    start = start.resolve()
    if not start.exists():
        raise InputError(f"{start} does not exist. Name an operator repository with --tree.")
    for root in (start, *start.parents):
        if (root / _CMAKE_CACHE).is_file():
            project = _project_name(root / _CMAKE_CACHE)
            return Tree(root, project, choose_profile(project, profile))
    raise InputError(
        f"{start} is not in a configured operator tree: neither it nor a parent has {_CMAKE_CACHE}. "
        "Name the tree with --tree, or configure it with "
        "`cmake -B build -DENABLE_BINARY=TRUE -DASCEND_COMPUTE_UNIT=<soc>`."
    )


def _project_name(cache: Path) -> str:
    if line := _PROJECT_LINE.search(read_text(cache, errors="replace")):
        return line[1]
    raise InputError(f"{cache} has no CMAKE_PROJECT_NAME line. Run cmake again to configure the tree.")
