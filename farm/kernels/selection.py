"""The operators that a request selects in a tree's sources, and whether the tree is configured for them."""

import os
from functools import cached_property
from typing import TYPE_CHECKING

from farm.cann.compiler.debug_flags import configured_flags, with_flags
from farm.cann.prepare.cmake_options import CmakeOptions
from farm.cann.prepare.limit import is_limited_by_farm, lacking, users_limit
from farm.cann.prepare.patterns import named_units
from farm.cann.prepare.state import TreeState
from farm.cann.socs import short_name
from farm.cann.tree import LIMIT, open_tree
from farm.errors import InputError
from farm.kernels.output_paths import output_paths
from farm.kernels.request import Request
from farm.settings import Settings
from farm.simulator.demo_tree import is_demo
from farm.system.files import is_same_file
from farm.system.text import listed
from farm.toolkits import toolkit_script

if TYPE_CHECKING:
    from farm.kernels.changed import ChangeSelector

# Names the tree whose `prepare` command is running. A farm within that command does not run it again.
LOCKED_TREE = "FARM_LOCKED_TREE"


class Selection:
    def __init__(self, request: Request, settings: Settings, earlier: "Selection | None" = None) -> None:
        """After preparing, what the `earlier` one has decided still holds."""
        self.request, self.settings = request, settings
        tree = open_tree(request.root, settings.profile)
        self.state = state = TreeState(tree, settings.home, toolkit_script(settings), settings.cmake_args)
        self.socs = list(dict.fromkeys(map(short_name, request.socs))) or tree.configured_socs()
        # It is empty if there are several, or if the repository's default is not known yet.
        self.soc = self.socs[0] if len(self.socs) == 1 else ""
        self.command = None if is_same_file(os.environ.get(LOCKED_TREE, ""), tree.root) else settings.prepare
        home = state.env.get("ASCEND_HOME_PATH")
        self.options = CmakeOptions(tree, settings.cmake_args, home, state.saved_record)
        self.may_prepare: bool = earlier.may_prepare if earlier else self._may_prepare()
        if self.may_prepare and not self.command:
            self.state = state.with_options(self.options.expected_cache())
        if earlier:
            self.changed = earlier.changed

    def after_copying(self) -> "Selection":
        self.state.look_at_copies()
        return self

    def after_preparing(self) -> "Selection":
        return Selection(self.request, self.settings, self)

    @cached_property
    def built_socs(self) -> list[str]:
        """A cache need not name any. The tree is then built for each SOC that has an ops-info."""
        return self.socs or self.state.tree.socs()

    @cached_property
    def changed(self) -> "ChangeSelector | None":
        request, tree = self.request, self.state.tree
        if not request.is_for_changes:
            return None
        from farm.kernels.changed import ChangeSelector

        socs = self.built_socs or [""]
        roots = output_paths(tree, socs, request.output, simulate=request.simulate)
        flags = with_flags(configured_flags(tree), request.flags)
        return ChangeSelector(self.state, request.since, dict(zip(socs, roots, strict=True)), flags)

    @cached_property
    def in_sources(self) -> set[str]:
        """The units that the request selects, whatever limit the tree has."""
        request, changed = self.request, self.changed
        units = named_units(
            self.state, self.soc, request.patterns or ["*"], request.exclude, must_match=self.may_prepare
        )
        return set(filter(changed.reason_for, units)) if changed else units

    @cached_property
    def limit_in_cache(self) -> set[str]:
        """The one that the user has given cmake. One in the settings replaces it."""
        limit = set() if self.options.limit else users_limit(self.state, self.state.files.tree.cache)
        # cmake would refuse an operator that has been deleted since.
        existing = limit & self.state.units.all
        return existing if existing or (self.request.patterns and self.state.units.operators) else limit

    @cached_property
    def units(self) -> set[str] | None:
        """Those to prepare. None for a whole tree, or for one whose operators farm cannot find."""
        state, patterns = self.state, self.request.patterns
        if not state.units.operators:
            return self.options.limit or self.limit_in_cache or None
        if self.options.limit:
            return self._within_the_settings_limit()
        if self.limit_in_cache and not patterns:
            # Operators that were named since are in the plan too.
            configured = self.limit_in_cache | (state.tree.limit & state.units.operators.keys())
            return self.in_sources & configured if self.changed else configured
        if not (patterns or self.request.exclude or self.changed) or self._has_every_operator(
            self.in_sources
        ):
            return None
        return self.in_sources

    @property
    def needs_nothing(self) -> bool:
        """Whether --changed has found no operator to prepare."""
        operators = self.state.units.operators
        return (
            bool(self.changed and operators) and self.units is not None and self.units.isdisjoint(operators)
        )

    def has_ops_info(self) -> bool:
        tree, record, socs = self.state.tree, self.state.record, set(self.built_socs)
        is_usable = tree.project and not tree.former_root and (not record or record.is_finished)
        return bool(is_usable and socs) and socs <= set(tree.socs()) & set(tree.configured_socs() or socs)

    def describe_limit(self) -> str:
        """Such as "2 of 376 operators are configured." It is empty for a whole tree."""
        every = self.state.operators_for(self.soc) if self.state.tree.limit else set()
        if (configured := sum(map(self.state.is_configured, every))) == len(every):
            return ""
        return f"{configured:,} of {len(every):,} operators {'is' if configured == 1 else 'are'} configured."

    def describe_unconfigured(self) -> str:
        """A sentence on the selected operators, and those that they need, which farm's limit leaves out."""
        state = self.state
        if not (is_limited_by_farm(state) and state.units.operators):
            return ""
        missing = sorted(map(state.units.label, lacking(state, self.in_sources)))
        return f"{state.tree.root} is not configured for {listed(missing)}." if missing else ""

    def refuse_unconfigured(self) -> None:
        if text := self.describe_unconfigured():
            raise InputError(
                f"{text} Run `farm prepare` with this selection, or let `farm submit` prepare it."
            )

    def is_configured_for_all(self) -> bool:
        """Whether a limit on the tree, whoever set it, leaves out none of the selected operators."""
        state = self.state
        is_limited = state.tree.limit and state.units.operators
        return not is_limited or all(map(state.is_configured, self.in_sources))

    def _may_prepare(self) -> bool:
        state, preparing = self.state, self.request.preparing
        if preparing in ("always", "never"):
            return preparing == "always"
        has_own_way = bool(self.command) or is_demo(state.tree.root)
        if not (state.tree.project and (state.record or state.tree.socs())):
            return has_own_way or state.can_generate
        return preparing == "unless others did" and (has_own_way or bool(state.record and state.can_generate))

    def _within_the_settings_limit(self) -> set[str]:
        limit, patterns = self.options.limit, self.request.patterns
        if not (patterns or self.changed):
            return limit
        units = self.in_sources & self.state.effects.needed_for(limit)
        if not (units or self.changed):
            raise InputError(
                f"The setting cmake_args limits the tree to {';'.join(sorted(limit))} with {LIMIT}, "
                f"which leaves out {', '.join(patterns)}. Add it, or remove the option."
            )
        return units

    def _has_every_operator(self, units: set[str]) -> bool:
        state = self.state
        others = (state.units.in_whole_tree & state.units.operators.keys()) - units
        has_all = not any(state.effects.is_defined_for(unit, self.soc) for unit in others)
        return has_all and units.isdisjoint(state.units.examples)
