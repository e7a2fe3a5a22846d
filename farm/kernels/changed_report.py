"""Says why `--changed` has selected each operator."""

from collections.abc import Iterator
from typing import Any

from farm.kernels.changed import Reasons
from farm.kernels.comparison import Comparison
from farm.system.git import COMMIT_SHOWN
from farm.system.text import counted


def changed_lines(comparison: Comparison, reasons: Reasons) -> Iterator[str]:
    since = f" since {comparison.ref} ({comparison.since[:COMMIT_SHOWN]})" if comparison.since else ""
    types = {op_type for _, op_type in reasons}
    which = "uncommitted changes" if comparison.only_uncommitted else "changes"
    found = f"{counted(len(types), 'operator')}:" if types else "none of the selected operators."
    yield f"The {which}{since} can affect {found}"
    by_reason: dict[str, dict[str, None]] = {}
    for (_, op_type), reason in reasons.items():
        by_reason.setdefault(reason, {})[op_type] = None
    for reason, own in by_reason.items():
        yield f"  {'Each' if len(own) == len(types) > 8 else ', '.join(own)}: {reason}."


def changed_json(comparison: Comparison, reasons: Reasons) -> dict[str, Any]:
    operators = [{"soc": soc, "type": op_type, "why": why} for (soc, op_type), why in reasons.items()]
    return {"since": comparison.since, "operators": operators}
