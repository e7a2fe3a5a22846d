"""What a command selects in a tree: first in the sources, to know what to prepare, and then as plans."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from farm.cann.compiler.debug_flags import configured_flags, with_flags
from farm.cann.compiler.environment import toolkit_environment
from farm.cann.names import checked_name
from farm.cann.parsing import read_text
from farm.cann.plan.kernel_choice import with_kernels
from farm.cann.plan.plan import Plan, planners, plans_of
from farm.cann.prepare.cmake_options import CmakeOptions
from farm.cann.prepare.limit import is_limited_by_farm, lacking, named_units, users_limit
from farm.cann.prepare.state import TreeState
from farm.cann.prepare.units import is_shared
from farm.cann.socs import CHIPS, short_name
from farm.cann.tree import CMAKE_LISTS, LIMIT, Tree, find_tree, open_tree
from farm.errors import InputError, suggestion
from farm.kernels.output_paths import output_paths
from farm.settings import Settings
from farm.simulator.demo_tree import is_demo
from farm.system.files import LOCKED_TREE

if TYPE_CHECKING:
    from farm.kernels.changed import Changed

# When a tree is prepared. "own" is for one that is not prepared yet, and for one that farm has prepared.
Preparing = Literal["always", "own", "first time", "never"]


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


class Selected(NamedTuple):
    plans: list[Plan]
    # Why --changed selects each operator, for people and for programs.
    lines: list[str]
    extra_json: dict[str, Any]
    warnings: list[str]
    # The operators that cannot be planned until the tree is prepared for them.
    unplanned: list[str]


def state_of(tree: Tree, settings: Settings) -> TreeState:
    return TreeState(tree, settings.home, toolkit_environment(settings.toolkit_env))


class Selection:
    def __init__(self, request: Request, settings: Settings, earlier: "Selection | None" = None) -> None:
        """After preparing, the `earlier` one's comparison still holds."""
        self.request, self.settings = request, settings
        tree = open_tree(request.root, settings.profile)
        self.state = state = state_of(tree, settings)
        self.socs = list(dict.fromkeys(map(short_name, request.socs))) or tree.configured_socs()
        self.soc = "" if self.socs[1:] else "".join(self.socs)
        self.command = None if os.environ.get(LOCKED_TREE) == str(tree.root) else settings.prepare
        self.options = CmakeOptions(
            tree, settings.cmake_args, state.env.get("ASCEND_HOME_PATH"), state.last_record
        )
        self.is_refreshed: bool = earlier.is_refreshed if earlier else self._may_prepare()
        if self.is_refreshed and not self.command:
            state.expect_options(self.options.expected_cache())
        if earlier:
            self.changed = earlier.changed

    @cached_property
    def changed(self) -> "Changed | None":
        request, tree = self.request, self.state.tree
        if not request.is_for_changes:
            return None
        from farm.kernels.changed import Changed

        socs = self.socs or tree.socs() or [""]
        roots = output_paths(tree, socs, request.output, simulate=request.simulate)
        flags = with_flags(configured_flags(tree), request.flags)
        return Changed(self.state, request.since, dict(zip(socs, roots, strict=True)), flags)

    @cached_property
    def users_limit(self) -> set[str]:
        return self.options.limit or users_limit(self.state, self.state.files.tree.cache)

    @cached_property
    def units(self) -> set[str] | None:
        """None for a whole tree, and for one whose operators farm cannot find in the sources."""
        request, state, limit = self.request, self.state, self.users_limit
        if not state.units.operators:
            return limit or None
        if not (request.patterns or self.changed):
            # Operators that were named since are in the plan too.
            return (
                (limit if self.options.limit else {*limit, *self._configured_operators()}) if limit else None
            )
        units = self._in_sources
        if self.options.limit or (limit and not request.patterns):
            units = units & (
                state.effects.needed_for(limit) | (set() if self.options.limit else state.tree.limit)
            )
            if request.patterns and not units and not self.changed:
                raise InputError(
                    f"The setting cmake_args limits the tree to {';'.join(sorted(limit))} with {LIMIT}, "
                    f"which leaves out {', '.join(request.patterns)}. Add it, or remove the option."
                )
            return units
        return None if self._has_every_operator(units) else units

    @property
    def needs_nothing(self) -> bool:
        return (
            self.units is not None
            and self.units.isdisjoint(self.state.units.operators)
            and bool(self.changed)
        )

    def check_socs(self) -> None:
        """A misspelt SOC would cost the prepared tree, and minutes of configuring."""
        tree, lists = self.state.tree, self.state.tree.root / CMAKE_LISTS
        for soc in set(self.socs) - {*CHIPS, *tree.configured_socs()}:
            hint = suggestion(soc, CHIPS)
            if hint and lists.is_file() and soc not in read_text(lists, "replace"):
                raise InputError(f"Neither farm nor {lists} knows the SOC {soc!r}.{hint}")
            checked_name(soc, "--soc")

    def after_copying(self) -> "Selection":
        self.state.look_at_copies()
        return self

    def after_preparing(self) -> "Selection":
        return Selection(self.request, self.settings, self)

    def extent(self) -> str:
        """It is empty for a whole tree."""
        state = self.state
        every = state.operators_for(self.soc) if state.tree.limit else set()
        configured = sum(map(state.is_configured, every))
        verb = "is" if configured == 1 else "are"
        return (
            f"{configured:,} of {len(every):,} operators {verb} configured."
            if configured < len(every)
            else ""
        )

    def plan(self, *, is_prepared: bool = True) -> Selected:
        """A tree that `is_prepared` has all that will be done for this command."""
        request, state = self.request, self.state
        is_planned = not (self.is_refreshed and self.needs_nothing) and (is_prepared or self.has_ops_info())
        plans = self._plans(is_prepared) if is_planned else self._empty_plans()
        if (request.kernels or request.dtypes) and (is_prepared or any(plan.operators for plan in plans)):
            plans = with_kernels(plans, request.kernels, request.dtypes) if is_planned else plans
        unplanned = set() if is_prepared else self._unplanned(plans if is_planned else [])
        selected = Selected(plans, [], {}, [], sorted(map(state.units.label, unplanned)))
        if self.changed:
            selected = self._only_changed(selected, self.changed, unplanned)
        if self.changed or (state.tree.limit and not request.patterns):
            selected = selected._replace(plans=list(map(self._with_deleted, selected.plans)))
        return selected

    def _may_prepare(self) -> bool:
        state, preparing = self.state, self.request.preparing
        if preparing in ("always", "never"):
            return preparing == "always"
        is_demo_tree = is_demo(state.tree.root)
        if not (self.command or is_demo_tree or state.can_generate):
            return False
        if not (state.tree.project and (state.record or state.tree.socs())):
            return True
        return preparing == "own" and bool(state.record or self.command or is_demo_tree)

    @cached_property
    def _in_sources(self) -> set[str]:
        request, changed = self.request, self.changed
        units = named_units(self.state, self.soc, request.patterns or ["*"], request.exclude)
        socs = self.socs or self.state.tree.socs() or [""]
        return {unit for unit in units if not changed or any(changed.reason_for(unit, soc) for soc in socs)}

    def _has_every_operator(self, units: set[str]) -> bool:
        others = self.state.units.in_whole_tree & self.state.units.operators.keys() - units
        is_whole = not any(self.state.effects.is_defined_for(unit, self.soc) for unit in others)
        return is_whole and units.isdisjoint(self.state.units.examples)

    def _configured_operators(self) -> set[str]:
        return {
            unit for unit in self.state.tree.limit if not is_shared(unit)
        } & self.state.units.operators.keys()

    def has_ops_info(self) -> bool:
        tree, record = self.state.tree, self.state.record
        is_usable = tree.project and not tree.former_root and not (record and record.stage != "finished")
        socs = set(self.socs or tree.socs())
        return bool(is_usable and socs) and socs <= set(tree.socs()) & set(tree.configured_socs() or socs)

    def _plans(self, is_prepared: bool) -> list[Plan]:
        request, state = self.request, self.state
        tree = state.tree if state.tree.project else find_tree(request.root, self.settings.profile)
        may_lack = not is_prepared or (bool(tree.limit) and bool(self.changed))

        def is_in_sources(pattern: str) -> bool:
            return (may_lack or (bool(tree.limit) and pattern in request.exclude)) and bool(
                state.units.matching(pattern)
            )

        plans = plans_of(planners(tree, request.socs, request.patterns, request.exclude, is_in_sources))
        if self.is_refreshed and (units := self.units) is not None:
            return [replace(plan, would_select=units.__contains__) for plan in plans]
        return plans

    def not_configured(self) -> list[str]:
        """The selected operators, or those that they need, which farm has left out of the tree."""
        state = self.state
        if not (is_limited_by_farm(state) and state.units.operators):
            return []
        return sorted(map(state.units.label, lacking(state, self._in_sources)))

    def is_configured_for_all(self) -> bool:
        """Whether a limit on the tree, whoever set it, leaves out none of the selected operators."""
        state = self.state
        return not (state.tree.limit and state.units.operators) or all(
            map(state.is_configured, self._in_sources)
        )

    def refuse_what_is_not_configured(self) -> None:
        if missing := self.not_configured():
            raise InputError(
                f"{self.state.tree.root} is not configured for {describe_names(missing)}. "
                "Run `farm prepare` with this selection, or let `farm submit` prepare the tree."
            )

    def _empty_plans(self) -> list[Plan]:
        tree = self.state.tree
        return [Plan(tree, soc, [], [], False, time.time(), is_emptied=True) for soc in self.socs]

    def _unplanned(self, plans: Sequence[Plan]) -> set[str]:
        state = self.state
        planned = {state.units.unit_of(one.type, one.name) for plan in plans for one in plan.operators}
        wanted = (
            state.operators_for(self.soc) if self.units is None else self.units & state.units.operators.keys()
        )
        # An operator with no kernels for this SOC is configured, and in no plan.
        copied = {
            unit
            for unit in wanted
            if state.is_configured(unit) and (state.tree.tbe / "ascendc" / unit).exists()
        }
        return set(filter(state.units.has_kernel, wanted - planned - copied if plans else wanted))

    def _only_changed(self, selected: Selected, changed: "Changed", unplanned: set[str]) -> Selected:
        from farm.kernels.changed import changed_json, changed_lines

        state, plans, reasons = self.state, [], dict[tuple[str, str], str]()
        prepared = self.units if self.is_refreshed and state.units.operators else None
        for plan in selected.plans:
            if not plan.is_emptied:
                plan, own = changed.narrow(
                    plan, state, self.settings, prepared, is_refreshed=self.is_refreshed
                )
                reasons |= own
            plans.append(plan)
        for unit in sorted(unplanned):
            reasons[self.soc, state.units.label(unit)] = changed.reason_for(unit, self.soc) or ""
        warnings = list(filter(None, [changed.comparison.warning]))
        is_limited = self.users_limit and state.units.operators and self.units is not None
        if is_limited and (
            beyond := sorted(map(state.units.label, self._in_sources - (self.units or set())))
        ):
            warnings.append(
                f"The changes can also affect {describe_names(beyond)}, which {LIMIT} leaves out."
            )
        lines, as_json = (
            list(changed_lines(changed.comparison, reasons)),
            changed_json(changed.comparison, reasons),
        )
        return Selected(plans, lines, {"changed": as_json}, warnings, selected.unplanned)

    def _with_deleted(self, plan: Plan) -> Plan:
        from farm.kernels.provenance import deleted_operators

        request = self.request
        (root,) = output_paths(plan.tree, [plan.soc], request.output, simulate=request.simulate)
        planned = {operator.folder for operator in plan.operators}
        return replace(plan, deleted=deleted_operators(self.state, root, plan.soc) - planned)


def describe_names(names: Sequence[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8:,} more" if names[8:] else "")
