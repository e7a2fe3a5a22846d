"""How the operator repositories differ from one another."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from farm.errors import InputError, suggestion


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
    "math": Profile("math", writes_commands_serially=False),
    "nn": Profile(
        "nn",
        library_layout="opp",
        op_file_suffixes=("_apt", "_910b"),
        respelt_names={"dynamic_rnn_v2": "dynamic_rnnv2"},
        folder_follows_name=True,
        lists_that_follow_name=frozenset({"embedding_bag"}),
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
