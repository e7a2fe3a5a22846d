"""The options with which farm configures an operator repository."""

import re
from collections.abc import Mapping, Sequence

from farm.cann.tree import Tree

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
_DEFINE = re.compile(r"-D\s*([^:=]+)(?::\w+)?=(.*)", re.DOTALL)


class CmakeOptions:
    def __init__(self, tree: Tree, cmake_args: Sequence[str], toolkit_home: str | None) -> None:
        self._cmake_args = list(cmake_args)
        # ops-math loses an argument without the first, and ops-cv fails a check without the second.
        defaults = {
            "CMAKE_BUILD_TYPE": "Release",
            "ASCEND_INSTALL_PATH": toolkit_home,
            "CANN_3RD_LIB_PATH": f"{tree.root}/third_party",
        }
        self._defaults = {name: value for name, value in defaults.items() if value}
        self.wanted = [*(f"-D{name}={value}" for name, value in self._defaults.items()), *cmake_args]

    def are_in(self, cache: Mapping[str, str]) -> bool:
        return dict(_defines(self._cmake_args)).items() <= cache.items()

    def withdrawn(
        self, cache: Mapping[str, str], earlier: Sequence[str], left: Mapping[str, str]
    ) -> list[str]:
        """The entries that farm set earlier and would not set now. Those that the user has set stay.

        `earlier` were wanted then, and `left` is the cache as that configuring left it: upstream adds an
        operator's dependencies to ASCEND_OP_NAME.
        """
        wanted = dict(_defines(self.wanted))
        names = [
            name
            for name, value in _defines(earlier)
            if name in cache and wanted.get(name) != value
            if cache[name] == value or (cache[name] == left.get(name) and name not in self._defaults)
        ]
        if "ASCEND_INSTALL_PATH" in names:
            names += [name for name in cache if cache[name].startswith(f"{cache['ASCEND_INSTALL_PATH']}/")]
        return names

    def expected_cache(self, cache: Mapping[str, str], withdrawn: Sequence[str]) -> dict[str, str]:
        kept = {name: value for name, value in cache.items() if name not in withdrawn}
        return kept | dict(_defines(self._cmake_args))

    def arguments(self, cache: Mapping[str, str], withdrawn: Sequence[str]) -> list[str]:
        unset = [f"-U{name}" for name in (*REMEMBERED_ENTRIES, *withdrawn)]
        missing = [name for name in self._defaults if not cache.get(name) or name in withdrawn]
        return [
            *unset,
            *(f"-D{name}={self._defaults[name]}" for name in missing),
            *REQUIRED,
            *self._cmake_args,
        ]


def _defines(args: Sequence[str]) -> list[tuple[str, str]]:
    joined = [f"-D{arg}" if before == "-D" else arg for before, arg in zip(["", *args], args, strict=False)]
    return [(found[1], found[2]) for found in map(_DEFINE.fullmatch, joined) if found]
