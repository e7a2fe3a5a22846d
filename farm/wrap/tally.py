"""What became of the calls, and the closing words on them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from farm.report.formatting import counted

MOST_REASONS = 8
NO_CALL = (
    "warning: No call of asc_opc reached the farm. If the command compiled kernels, it ran the compiler by "
    "its full path, or put the toolkit first on PATH again."
)


@dataclass
class Tally:
    """An entry for each call, in lists, which threads can append to."""

    served: list[str] = field(default_factory=list)
    # Why each went to the real compiler, or failed.
    passed_on: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)

    def lines(self, status: int) -> Iterator[str]:
        groups = {"served": self.served, "passed to the real compiler": self.passed_on, "failed": self.failed}
        total = sum(map(len, groups.values()))
        parts = ", ".join(f"{len(calls):,} {word}" for word, calls in groups.items() if calls)
        yield f"{counted(total, 'call')} of asc_opc: {parts}." if total else NO_CALL
        yield from _reasons("passed on", self.passed_on)
        yield from _reasons("failed", self.failed)
        if status:
            yield f"The command exited with {status}."
        elif self.failed:
            yield (
                f"WARNING: THE COMMAND EXITED WITH 0, BUT {counted(len(self.failed), 'call').upper()} OF "
                "asc_opc FAILED. Kernels are missing from its output: do not ship it."
            )


def _reasons(word: str, reasons: list[str]) -> Iterator[str]:
    counts = Counter(reasons)
    for reason, number in counts.most_common(MOST_REASONS):
        yield f"    {number:,} {word}: {reason}"
    if len(counts) > MOST_REASONS:
        yield f"    and {counted(len(counts) - MOST_REASONS, 'more reason')}"
