"""The files that users edit, of which cmake puts copies under build/tbe."""

import codecs
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from farm.action import SANDBOX
from farm.cann.plan import Operator
from farm.cann.sources import mounts
from farm.cann.steps import ENTRY_FILE, OUTPUT_FOLDER, WORK_FOLDER
from farm.cann.tree import Tree
from farm.errors import InputError

MAX_DEPTH = 4
_PARTS = {"op_kernel", "op_host"}
_WITHOUT_OPERATORS = {"build", "build_out", "docs", "examples", "experimental", "tests", "third_party"}
_SANDBOX_PATH = re.compile(re.escape(SANDBOX) + r"""/([^\s:'"`,;()<>\[\]]*)""")


class Originals:
    def __init__(self, tree: Tree, extra_inputs: Sequence[Path] = ()) -> None:
        self._root = tree.root
        self._mounts = mounts(tree, extra_inputs)
        self._tbe = f"{tree.tbe.relative_to(tree.root)}/"
        self._configs: dict[str, dict[str, list[str]]] = {}

    def original(self, path: str, soc: str) -> Path | None:
        """The original of a copy, which is given relative to the tree's root."""
        candidates = self._candidates(path, soc)
        if len(candidates) > 1:
            candidates.sort(key=lambda candidate: not _same(f"{self._root}/{path}", candidate))
        return Path(candidates[0]) if candidates else None

    def stale(self, operators: Sequence[Operator], sources: Iterable[str]) -> list[tuple[Path, Path]]:
        """Each (copy, original) that differs by more than line endings."""
        socs = dict.fromkeys(sources, "")
        for operator in operators:
            for config in filter(None, (operator.binary_json, operator.key_ini)):
                socs[str(config).removeprefix(f"{self._root}/")] = operator.soc
        return [
            (self._root / path, original)
            for path, soc in sorted(socs.items())
            if (original := self.original(path, soc)) and not _same(f"{self._root}/{path}", str(original))
        ]

    def localise(self, text: str) -> str:
        """A compiler's log, with each sandbox path changed to the file that the user edits."""
        return _SANDBOX_PATH.sub(self._local_path, text).replace(SANDBOX, str(self._root))

    def _local_path(self, match: re.Match[str]) -> str:
        path = os.path.normpath(match[1])
        steps = path.split("/")
        if steps[0] in (ENTRY_FILE, OUTPUT_FOLDER, WORK_FOLDER):
            # These exist only in the sandbox, so a path into the tree would mislead.
            return path
        if extra := self._mounts.get("/".join(steps[:2])):
            return str(extra.joinpath(*steps[2:]))
        return str(self.original(path, "") or self._root / path)

    def _candidates(self, path: str, soc: str) -> list[str]:
        """Several folders can share a name, as the `common` of each category does."""
        if not path.startswith(self._tbe):
            return []
        match path.removeprefix(self._tbe).split("/", 2):
            case ["ascendc", name, rest]:
                files = [f"{folder}/op_kernel/{rest}" for folder in self._folders.get(name, ())]
                return [file for file in files if os.path.isfile(file)]
            case ["config", folder_soc, rest] if "/" in rest:
                name, _, file = rest.partition("/")
                files = self._configs_of(soc or folder_soc).get(file, [])
                return [file for file in files if f"/{name}/op_host/" in file] or list(files)
        return []

    def _configs_of(self, soc: str) -> dict[str, list[str]]:
        """By file name, since one folder can hold the files of several operators."""
        if soc not in self._configs:
            self._configs[soc] = defaultdict(list)
            for folders in self._folders.values():
                for entry in (e for folder in folders for e in _entries(f"{folder}/op_host/config/{soc}")):
                    self._configs[soc][entry.name].append(entry.path)
        return self._configs[soc]

    @cached_property
    def _folders(self) -> dict[str, list[str]]:
        by_name = defaultdict(list)
        for folder in sorted(_operator_folders(str(self._root), MAX_DEPTH)):
            by_name[os.path.basename(folder)].append(folder)
        return by_name


def _operator_folders(folder: str, depth: int) -> Iterator[str]:
    names = {entry.name for entry in _entries(folder) if entry.is_dir() and entry.name[0] != "."}
    if names & _PARTS:
        yield folder
    if depth:
        for name in names - _WITHOUT_OPERATORS:
            if not name.startswith("op_"):
                yield from _operator_folders(f"{folder}/{name}", depth - 1)


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:
        return []


def _same(copy: str, original: str) -> bool:
    try:
        one, other = Path(copy).read_bytes(), Path(original).read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. Restore it.") from error
    return one == other or _plain(one) == _plain(other)


def _plain(data: bytes) -> bytes:
    """As dos2unix leaves it."""
    return data.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
