"""The options with which farm configures an operator repository."""

import re
from collections.abc import Sequence

from farm.cann.prepare.record import PrepareRecord
from farm.cann.tree import LIMIT, Tree, names_in

# Without the first, the targets do not exist. Without the second, ops-nn generates no ops-info.
REQUIRED = ("-DENABLE_BINARY=TRUE", "-DENABLE_GEN_ACLNN=ON")
# In these, the cache remembers the operators, their types and their targets for ever.
REMEMBERED_ENTRIES = (
    "OP_CACHE_*",
    "*_ALL_COMPUTE_PAIRS",
    "kernel_src_*",
    "AICPU_*_OBJ_TARGETS",
    "PE_OBJECTS_LIST",
)
# build.sh can leave these on, and the targets then do not exist.
IN_THE_WAY = ("ENABLE_TEST", "PREPROCESS_ONLY", "ENABLE_ASC_BUILD")
_DEFINE = re.compile(r"-D\s*([^:=]+)(?::\w+)?=(.*)", re.DOTALL)


class CmakeOptions:
    def __init__(
        self, tree: Tree, cmake_args: Sequence[str], toolkit_home: str | None, record: PrepareRecord | None
    ) -> None:
        self._tree, self._cmake_args, self._record = tree, list(cmake_args), record or PrepareRecord()
        self._defined = dict(_defines(cmake_args))
        # ops-math loses an argument without the first, and ops-cv fails a check without the second.
        defaults = {
            "CMAKE_BUILD_TYPE": "Release",
            "ASCEND_INSTALL_PATH": toolkit_home or self._earlier_toolkit_home(),
            "CANN_3RD_LIB_PATH": f"{tree.root}/third_party",
        }
        self._defaults = {name: value for name, value in defaults.items() if value}
        self.wanted = [*(f"-D{name}={value}" for name, value in self._defaults.items()), *cmake_args]
        self._withdrawn = self._find_withdrawn()
        # No selection goes beyond it.
        self.limit = names_in(self._defined.get(LIMIT, ""))

    def are_in_cache(self) -> bool:
        return self._defined.items() <= self._tree.cache.items()

    def expected_cache(self) -> dict[str, str]:
        kept = {name: value for name, value in self._tree.cache.items() if name not in self._withdrawn}
        return kept | self._defined

    def arguments(self) -> list[str]:
        tree, withdrawn = self._tree, self._withdrawn
        missing = [name for name in self._defaults if not tree.cache.get(name) or name in withdrawn]
        return [
            *(f"-U{name}" for name in (*REMEMBERED_ENTRIES, *withdrawn)),
            *(f"-D{name}={self._defaults[name]}" for name in missing),
            *(f"-D{name}=OFF" for name in (*IN_THE_WAY, *tree.profile.hide_the_library) if tree.is_on(name)),
            *REQUIRED,
            *self._cmake_args,
        ]

    def _earlier_toolkit_home(self) -> str | None:
        """A shell that has not sourced the toolkit is no reason to configure again."""
        earlier = dict(_defines(self._record.cmake_args)).get("ASCEND_INSTALL_PATH")
        return None if "ASCEND_INSTALL_PATH" in self._defined else earlier

    def _find_withdrawn(self) -> list[str]:
        """The entries that farm set earlier and would not set now. Those that the user has set stay.

        Configuring may have changed one: upstream adds an operator's dependencies to ASCEND_OP_NAME.
        """
        cache, left, wanted = self._tree.cache, self._record.cache, dict(_defines(self.wanted))
        names = [
            name
            for name, value in _defines(self._record.cmake_args)
            if name in cache and wanted.get(name) != value
            if cache[name] == value or (cache[name] == left.get(name) and name not in self._defaults)
        ]
        if "ASCEND_INSTALL_PATH" in names:
            names += [name for name in cache if cache[name].startswith(f"{cache['ASCEND_INSTALL_PATH']}/")]
        return names


def _defines(args: Sequence[str]) -> list[tuple[str, str]]:
    joined = [f"-D{arg}" if before == "-D" else arg for before, arg in zip(["", *args], args, strict=False)]
    return [(found[1], found[2]) for found in map(_DEFINE.fullmatch, joined) if found]
