"""Where this host's folders lie in a sandbox.

A tree and each of `extra_inputs` have a fixed place. Any other folder gets a number, and is cut off just
above what the compile reaches in it. So the paths say nothing of where a project is checked out or built.
"""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from farm.cann.inputs.paths import Place

NUMBERED = "sources"
# Until the scan ends, the sandbox is taken to have the whole file system in this folder.
_UNPLACED = "@host"


def fixed_mounts(tree_root: Path | None, extra_inputs: Sequence[Path]) -> dict[str, Path]:
    extra = {f"extra/{number}": path for number, path in enumerate(extra_inputs)}
    return {"": tree_root, **extra} if tree_root else extra


def unplaced(path: Path | str) -> Place:
    real = os.path.realpath(path)
    return Place(f"{_UNPLACED}{real}".rstrip("/"), real)


class Mounts:
    """Those of one script."""

    def __init__(self, fixed: dict[str, Path], reached: Iterable[str] = ()) -> None:
        """`reached` are the highest folders on the ways to its inputs, in the order that numbers them."""
        folders = [f"{path}/" for path in dict.fromkeys(reached) if f"{path}/".startswith(f"{_UNPLACED}/")]
        outermost = [min(filter(folder.startswith, folders), key=len) for folder in folders]
        self._numbered = {top: f"{NUMBERED}/{n}/" for n, top in enumerate(dict.fromkeys(outermost))}
        self._hosts = {name: Path(top.removeprefix(_UNPLACED)) for top, name in self._numbered.items()}
        self._hosts |= {f"{name}/".lstrip("/"): path for name, path in sorted(fixed.items(), reverse=True)}

    def placed(self, inside: str) -> str:
        """The path in the sandbox of what a scan has found."""
        for top, name in self._numbered.items():
            if f"{inside}/".startswith(top):
                return f"{name}{inside[len(top) :]}".rstrip("/")
        return inside

    def host_path(self, path: str) -> Path | None:
        names = (name for name in self._hosts if f"{path}/".startswith(name))
        return next((self._hosts[name] / path[len(name) :] for name in names), None)
