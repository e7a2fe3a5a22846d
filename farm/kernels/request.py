"""What a command asks of a tree."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

# When the command prepares the tree.
Preparing = Literal["always", "unless others did", "if unprepared", "never"]


@dataclass(frozen=True)
class Request:
    root: Path
    socs: Sequence[str] = ()
    patterns: Sequence[str] = ()
    exclude: Sequence[str] = ()
    kernels: Sequence[str] = ()
    dtypes: Sequence[str] = ()
    is_for_changes: bool = False
    # None for the main branch.
    since: str | None = None
    output: str | None = None
    simulate: bool = False
    # For the compiler.
    flags: Mapping[str, str] = field(default_factory=dict)
    preparing: Preparing = "never"
