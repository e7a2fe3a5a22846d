"""Selects some of the operators' kernels, by their names and by the dtypes of their tensors."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from farm.cann.plan.plan import Kernel, Operator, Plan, with_operators
from farm.errors import InputError

# Binary JSON files write `float` and `float32` for one type.
_DTYPE_NAMES = {
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "float": "float32",
}


def with_kernels(
    plans: Sequence[Plan], patterns: Sequence[str], dtypes: Sequence[str], *, must_match: bool
) -> list[Plan]:
    """Keeps the kernels whose names match a glob, and that have a tensor of one of the dtypes."""
    wanted = set(_usual_names(dtypes))

    def is_kept(kernel: Kernel) -> bool:
        is_named = not patterns or any(_matches(kernel, pattern) for pattern in patterns)
        return is_named and not (wanted and wanted.isdisjoint(_usual_names(kernel.dtypes)))

    def narrowed(operator: Operator) -> Operator:
        kept = tuple(filter(is_kept, operator.kernels))
        return replace(operator, kernels=kept, kernels_left_out=len(operator.kernels) - len(kept))

    if must_match:
        _check_matches(plans, patterns, wanted)
    return [
        with_operators(plan, [one for one in map(narrowed, plan.operators) if one.kernels]) for plan in plans
    ]


def _check_matches(plans: Sequence[Plan], patterns: Sequence[str], wanted: set[str]) -> None:
    every = [kernel for plan in plans for operator in plan.operators for kernel in operator.kernels]
    for pattern in patterns:
        if not any(_matches(kernel, pattern) for kernel in every):
            wider = f"*{pattern.strip('*')}*"
            hint = f"Did you mean {wider!r}?" if any(_matches(kernel, wider) for kernel in every) else ""
            raise InputError(
                f"No selected kernel matches {pattern!r}. {hint or '`farm explain` lists them.'}"
            )
    named = (one for one in every if wanted and any(_matches(one, pattern) for pattern in patterns or ["*"]))
    present = {dtype for kernel in named for dtype in _usual_names(kernel.dtypes)}
    if missing := wanted - present:
        raise InputError(
            f"No selected kernel has a tensor of the dtype {min(missing)!r}. "
            f"They have {', '.join(sorted(present)) or 'none'}."
        )


def _matches(kernel: Kernel, pattern: str) -> bool:
    return fnmatchcase(kernel.name.lower(), pattern.lower())


def _usual_names(dtypes: Sequence[str]) -> Iterator[str]:
    return (_DTYPE_NAMES.get(dtype.lower(), dtype.lower()) for dtype in dtypes)
