"""`--changed`: the operators that a tree's changes can affect, or that are outdated in its output root."""

from collections.abc import Mapping, Set
from dataclasses import replace
from pathlib import Path

from farm.cann.affected.operators import Affected, affected
from farm.cann.affected.reads import ReadFinder
from farm.cann.inputs.sources import SourceScanner
from farm.cann.plan.plan import Operator, Plan, with_operators
from farm.cann.prepare.staleness import Staleness
from farm.cann.prepare.state import TreeState
from farm.cann.prepare.units import is_shared
from farm.kernels.comparison import compare
from farm.kernels.provenance import fingerprint_of, published_from, unit_of, why_outdated
from farm.publish.published import published_operators
from farm.settings import Settings
from farm.store.snapshot import Snapshot

# By SOC and type.
Reasons = dict[tuple[str, str], str]


class ChangeSelector:
    """It first selects units in the sources. Once they are prepared, their scripts can spare some."""

    def __init__(
        self, state: TreeState, ref: str | None, roots: Mapping[str, Path], flags: Mapping[str, str]
    ) -> None:
        """`roots` are the output roots by SOC, and `flags` the debugging flags of this build."""
        self._roots, self._flags = roots, flags
        self._published = {soc: published_operators(root, soc) for soc, root in roots.items()}
        self.comparison = compare(state, ref, has_output=any(self._published.values()))
        self._affected = {soc: self._find_affected(state, soc) for soc in roots}

    def reason_for(self, unit: str) -> str:
        """As far as the sources tell, on any of the SOCs. It is empty if the unit is not selected."""
        return next(filter(None, (one.reason_for(unit) for one in self._affected.values())), "")

    def emptied(self, plan: Plan, state: TreeState) -> set[str]:
        """The folders of the selected operators that are prepared, and now have no kernels."""
        soc = plan.soc if plan.soc in self._roots else ""
        own = published_from(plan.tree.root, self._roots[soc], self._published[soc])
        units = {folder: unit_of(origin, folder, state) for folder, origin in own.items()}
        selected = {
            folder
            for folder, unit in units.items()
            if unit and self.reason_for(unit) and state.is_configured(unit)
        }
        return selected - {operator.folder for operator in plan.operators}

    def narrow(
        self, plan: Plan, state: TreeState, settings: Settings, units: Set[str] | None, *, is_up_to_date: bool
    ) -> tuple[Plan, Reasons]:
        """If the tree `is_up_to_date`, it is so only for these `units`, and the sources have told all."""
        # Before a tree is first configured, its default SOC is not known.
        soc = plan.soc if plan.soc in self._roots else ""
        found, snapshot = self._affected[soc], Snapshot(settings.home)
        home = Path(named) if (named := state.env.get("ASCEND_HOME_PATH")) else None
        scanner = SourceScanner(plan.tree, snapshot, settings.extra_inputs, home)
        files = {**self.comparison.hidden.files, **self.comparison.changes.files}
        finder = ReadFinder(state, plan.soc, files, scanner, snapshot)
        everything = found.everything or ("" if is_up_to_date else _why_in_doubt(plan, state))
        reasons = {}
        for operator in plan.operators:
            unit = state.units.of(operator) or ""
            is_selected = found.reason_for(unit) and (units is None or unit in units)
            # One that has no unit was deleted, unless the tree has no sources at all.
            if is_up_to_date and (unit or units is not None) and not is_selected:
                continue
            why = everything or found.certainly.get(unit) or finder.change_read_by(operator)
            if why := why or self._why_outdated(operator, soc, state, scanner):
                reasons[plan.soc, operator.type] = why
        narrowed = with_operators(plan, [one for one in plan.operators if (plan.soc, one.type) in reasons])
        return (narrowed if everything else replace(narrowed, complete=False)), reasons

    def _find_affected(self, state: TreeState, soc: str) -> Affected:
        shown = affected(state, self.comparison.changes, soc)
        hidden = affected(state, self.comparison.hidden, soc)
        notes = {unit_of(note.origin, folder, state): note for folder, note in self._published[soc].items()}
        found = Affected(
            self.comparison.unknown or shown.everything, dict(shown.certainly), dict(shown.possibly)
        )
        for unit in state.units.all:
            if is_shared(unit) or unit in found.certainly:
                continue
            # An operator's entry in the root's manifest says more than the record of preparing does.
            if note := notes.get(unit):
                is_there = (self._roots[soc] / f"config/{soc}/{note.origin.list_name}.json").exists()
                if (
                    flaw := why_outdated(note, state, unit, soc, self._flags)
                    if is_there
                    else "lost its kernels"
                ):
                    found.certainly[unit] = shown.possibly.get(unit) or f"{self._roots[soc]} has {flaw}"
            elif why := hidden.everything or hidden.certainly.get(unit):
                found.certainly[unit] = why
            elif why := hidden.possibly.get(unit):
                found.possibly.setdefault(unit, why)
        return found

    def _why_outdated(self, operator: Operator, soc: str, state: TreeState, scanner: SourceScanner) -> str:
        """For what only a prepared tree shows, such as a copy that somebody has edited."""
        if not (note := self._published[soc].get(operator.folder)):
            return ""
        now = scanner.sources(operator.script).digest, fingerprint_of(operator, state)
        is_outdated = note.origin.is_partial or (note.origin.sources, note.origin.fingerprint) != now
        return f"{self._roots[soc]} has kernels from other sources" if is_outdated else ""


def _why_in_doubt(plan: Plan, state: TreeState) -> str:
    """With stale scripts, the plan itself may be wrong, and lack a new operator."""
    for stale in Staleness(state).of_plan(plan):
        if stale.kind in ("generated", "rules"):
            return f"the tree must be prepared before farm can tell. {stale.message}".removesuffix(".")
    return ""
