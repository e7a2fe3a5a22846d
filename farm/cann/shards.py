"""The thread split: which kernels travel together."""

import math
from collections.abc import Sequence
from itertools import groupby

from farm.cann.plan.plan import Kernel


def split(kernels: Sequence[Kernel], threads: int | None) -> list[list[Kernel]]:
    """Cuts each mode's kernels, in order, into at most `threads` runs; None gives one kernel per shard."""
    shards: list[list[Kernel]] = []
    for _, group in groupby(kernels, key=lambda kernel: (kernel.mode, kernel.flags)):
        run = list(group)
        size = math.ceil(len(run) / threads) if threads else 1
        shards += (run[start : start + size] for start in range(0, len(run), size))
    return shards
