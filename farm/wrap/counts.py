"""What became of a wrapped command's calls, for its summary."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from farm.system.text import counted

MAX_REASONS = 8
NO_CALL = (
    "warning: No call of asc_opc reached the farm, and none of opc. If the command compiled kernels, it ran "
    "the compiler by its full path, or put the toolkit first on PATH again."
)


@dataclass
class CallCounts:
    """The calls, by what became of them. They are kept in lists, since any thread can append to a list."""

    programs: set[str] = field(default_factory=set)
    served: list[str] = field(default_factory=list)
    # The served calls that --tiling_key gave nothing to compile.
    left_out: list[str] = field(default_factory=list)
    # Why each call went to the real compiler, or failed.
    passed_on: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)

    @property
    def compiler(self) -> str:
        return " and ".join(sorted(self.programs.copy())) or "the compiler"

    def lines(self) -> Iterator[str]:
        groups = {"served": self.served, "passed to the real compiler": self.passed_on, "failed": self.failed}
        total = sum(map(len, groups.values()))
        parts = ", ".join(f"{len(calls):,} {word}" for word, calls in groups.items() if calls)
        yield f"{counted(total, 'call')} of {self.compiler}: {parts}." if total else NO_CALL
        left_out = [f"{op_type} has none of the keys that --tiling_key names." for op_type in self.left_out]
        yield from _reasons("gave no kernel", left_out)
        yield from _reasons("passed on", self.passed_on)
        yield from _reasons("failed", self.failed)


def _reasons(word: str, reasons: list[str]) -> Iterator[str]:
    counts = Counter(reasons)
    for reason, number in counts.most_common(MAX_REASONS):
        yield f"    {number:,} {word}: {reason}"
    if len(counts) > MAX_REASONS:
        yield f"    and {counted(len(counts) - MAX_REASONS, 'more reason')}"
