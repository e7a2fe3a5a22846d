"""`--changed`: the operators that a tree's changes can affect, or that are outdated in its output root."""

from collections.abc import Iterator, Mapping, Set
from dataclasses import replace
from pathlib import Path
from typing import Any

from farm.cann.affected.operators import affected, describe_change
from farm.cann.affected.reads import ReadFinder
from farm.cann.inputs.sources import SourceScanner
from farm.cann.plan.plan import Operator, Plan, with_operators
from farm.cann.prepare.repository import OPTIONS_FILE
from farm.cann.prepare.staleness import Staleness
from farm.cann.prepare.state import TreeState
from farm.cann.prepare.units import is_shared
from farm.kernels.comparison import Comparison, compare
from farm.kernels.provenance import originals_of, read_provenance, why_outdated
from farm.settings import Settings
from farm.store.snapshot import Snapshot
from farm.system.git import COMMIT_SHOWN
from farm.system.text import counted

# By SOC and type.
Reasons = dict[tuple[str, str], str]


class Changed:
    def __init__(
        self, state: TreeState, ref: str | None, roots: Mapping[str, Path], flags: Mapping[str, str]
    ) -> None:
        """`roots` are the output roots by SOC, and `flags` the debugging flags of this build."""
        self._notes = {soc: read_provenance(root, soc) for soc, root in roots.items()}
        self.comparison = comparison = compare(state, ref, has_output=any(self._notes.values()))
        self._everything: dict[str, str] = {}
        self._certainly: dict[str, dict[str, str]] = {}
        self._possibly: dict[str, dict[str, str]] = {}
        for soc, root in roots.items():
            shown, hidden = (affected(state, one, soc) for one in (comparison.changes, comparison.hidden))
            # An operator's note in the root says more than the record of preparing does.
            noted = {note.unit_in(state, folder): note for folder, note in self._notes[soc].items()}
            unnoted = [unit for unit in state.units.all if unit not in noted and not is_shared(unit)]
            self._everything[soc] = comparison.unknown or shown.everything
            self._certainly[soc] = {
                **{unit: why for unit in unnoted if (why := hidden.everything or hidden.certainly.get(unit))},
                **{
                    unit: f"{root} has {why}"
                    for unit, note in noted.items()
                    if unit
                    and unit not in shown.possibly
                    and (why := why_outdated(note, state, unit, soc, flags))
                },
                **shown.certainly,
                **{unit: why for unit, why in shown.possibly.items() if unit in noted},
            }
            self._possibly[soc] = {unit: why for unit, why in hidden.possibly.items() if unit not in noted}
            self._possibly[soc] |= shown.possibly
        self._roots = roots

    def reason_for(self, unit: str | None, soc: str) -> str | None:
        """As far as the sources tell."""
        soc = self._known(soc)
        return (
            self._everything[soc]
            or self._certainly[soc].get(unit or "")
            or self._possibly[soc].get(unit or "")
        )

    def narrow(
        self,
        plan: Plan,
        state: TreeState,
        settings: Settings,
        prepared: Set[str] | None,
        *,
        is_refreshed: bool,
    ) -> tuple[Plan, Reasons]:
        """`prepared` are the units that were selected in the sources, if no others are up to date."""
        soc, snapshot = self._known(plan.soc), Snapshot(settings.home)
        home = Path(named) if (named := state.env.get("ASCEND_HOME_PATH")) else None
        scanner = SourceScanner(plan.tree, snapshot, settings.extra_inputs, home)
        files = {**self.comparison.hidden.files, **self.comparison.changes.files}
        finder = ReadFinder(state, plan.soc, files, scanner, snapshot)
        # The plan itself may then be wrong, and lack a new operator.
        stale = () if is_refreshed else Staleness(state).of_plan(plan)
        doubt = next((one.message for one in stale if one.kind in ("generated", "rules")), "")
        everything = self._everything[soc] or (
            doubt and f"the tree must be prepared before farm can tell. {doubt[:-1]}"
        )

        def reason(operator: Operator) -> str | None:
            unit, note = (
                state.units.unit_of(operator.type, operator.name),
                self._notes[soc].get(operator.folder),
            )
            if prepared is not None and unit not in prepared:
                return None
            if why := everything or self._certainly[soc].get(unit or ""):
                return why
            if is_refreshed and unit and unit not in self._possibly[soc]:
                return None
            if not unit and OPTIONS_FILE in files:
                return describe_change(OPTIONS_FILE, files[OPTIONS_FILE])
            if why := finder.change_read_by(operator):
                return why
            now = scanner.sources(operator.script).digest, originals_of(operator, state)
            is_outdated = note and (note.is_partial or (note.sources, note.originals) != now)
            return f"{self._roots[soc]} has kernels from other sources" if is_outdated else None

        reasons = {(plan.soc, one.type): why for one in plan.operators if (why := reason(one))}
        narrowed = with_operators(plan, [one for one in plan.operators if (plan.soc, one.type) in reasons])
        return (narrowed if everything else replace(narrowed, complete=False)), reasons

    def _known(self, soc: str) -> str:
        """Before a tree is first configured, its default SOC is not known."""
        return soc if soc in self._roots else ""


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
