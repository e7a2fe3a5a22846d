"""Where a change of host code can lead.

Host code gives a kernel its definition and its tiling structs. It registers both under the operator's type,
so it can affect an operator only by lying in its folder or by naming it.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from farm.cann.prepare.effects import Effects
from farm.cann.prepare.repository import Role, is_unused, list_sources, operator_names, role_of
from farm.cann.tree import Tree
from farm.system.files import read_file

# An underscore ends a word, since a struct for one tiling key is registered as Add_1000.
_WORD = re.compile(rb"[A-Za-z0-9]+")
_STRUCT = re.compile(rb"BEGIN_TILING_DATA_DEF\w*\s*\(\s*(\w+)")


class Reach(NamedTuple):
    """The files whose meaning may have changed, and all words in them."""

    sources: set[str]
    words: set[str]

    def names(self, op_type: str) -> bool:
        return self.words.issuperset(op_type.split("_"))


class HostCode:
    def __init__(self, tree: Tree, changed: Iterable[str]) -> None:
        self._tree, self._changed = tree, changed

    def reach(self, path: str) -> set[str]:
        """The file and all host code that includes it. An operator's cmake file counts as its host code."""
        return {path} if role_of(path) is Role.RULE else self._effects.host_code_with(path)

    def with_namesakes(self, sources: set[str], earlier_text: bytes) -> Reach:
        """Of two structs with one name, either may be the one that a kernel gets."""
        texts = [earlier_text, *map(self.text_of, sources)]
        structs = {struct for text in texts for struct in _STRUCT.findall(text)}
        others = {
            one for struct in structs for file in self._files_by_struct[struct] for one in self.reach(file)
        }
        texts += map(self.text_of, others - sources)
        return Reach(sources | others, {word.decode() for text in texts for word in _WORD.findall(text)})

    def owners(self, path: str) -> set[str]:
        """By name. One folder may define several operators."""
        folders = operator_names(self._tree, path)
        return folders.union(*(self._defined_together[folder] for folder in folders))

    def text_of(self, path: str) -> bytes:
        with contextlib.suppress(OSError):
            return read_file(self._tree.root / path)
        return b""

    @cached_property
    def _sources(self) -> list[str]:
        """With the deleted ones, whose includers are still to be found."""
        changed = (path for path in self._changed if not is_unused(self._tree, path))
        return sorted({*list_sources(self._tree), *changed})

    @cached_property
    def _effects(self) -> Effects:
        return Effects(self._tree, self._sources)

    @cached_property
    def _defined_together(self) -> dict[str, set[str]]:
        together: dict[str, set[str]] = defaultdict(set)
        for path in self._sources:
            names = operator_names(self._tree, path) if role_of(path) is Role.DEFINITION else set()
            for name in names:
                together[name] |= names
        return together

    @cached_property
    def _files_by_struct(self) -> dict[bytes, list[str]]:
        files = defaultdict(list)
        for path in self._sources:
            for struct in _STRUCT.findall(self.text_of(path)) if role_of(path) is Role.LIBRARY else ():
                files[struct].append(path)
        return files
