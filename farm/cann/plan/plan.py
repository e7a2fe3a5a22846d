"""Expands a prepared tree into the operators and kernels to compile, and splits those into shards."""

import json
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import groupby
from pathlib import Path

from farm.cann.compiler.debug_flags import configured_flags
from farm.cann.names import checked_list_name, checked_name
from farm.cann.plan.binary_json import BinaryJson, check_kernel_count, read_binary_json
from farm.cann.plan.modes import ModeRules, Pass
from farm.cann.plan.ops_info import DYNAMIC_FLAG, Declaration, OpsInfo
from farm.cann.plan.upstream_plan import upstream_differences
from farm.cann.socs import chip_name, short_name
from farm.cann.tree import LIMIT, Tree
from farm.errors import InputError, suggestion


@dataclass(frozen=True, slots=True)
class Kernel:
    """One entry of a binary JSON in one mode. `document` is the compiler's input JSON for it alone."""

    name: str
    mode: str
    flags: Mapping[str, str]
    document: str

    @property
    def dtypes(self) -> list[str]:
        """Those of its inputs and outputs, each once."""
        (entry,) = json.loads(self.document)["op_list"]
        return list(dict.fromkeys(_dtypes_in([entry.get("inputs"), entry.get("outputs")])))


@dataclass(frozen=True, slots=True)
class Operator:
    """`name` is its directory in the source tree; `folder` and `list_name` are its places in the output."""

    type: str
    name: str
    folder: str
    list_name: str
    soc: str
    script: Path
    binary_json: Path
    key_ini: Path | None
    kernels: tuple[Kernel, ...]
    # How many more it has. Without them it must not be published.
    kernels_left_out: int = 0


@dataclass(frozen=True, slots=True)
class Plan:
    """What to build for one SOC. It is `complete` if it has every operator of the tree."""

    tree: Tree
    soc: str
    operators: list[Operator]
    warnings: list[str]
    complete: bool
    # When its files began to be read. Of two builds, the later one's kernels stay.
    read_at: float
    # --changed or --kernels has left it no operator.
    is_emptied: bool = False
    # The output folders of operators that the sources no longer have. A complete plan needs no such list.
    deleted: frozenset[str] = frozenset()
    # Whether it would have an operator of that name, if the tree declared one.
    would_select: Callable[[str], bool] = field(default=lambda _: False, compare=False)


def plan_builds(tree: Tree, socs: Sequence[str], patterns: Sequence[str]) -> list[Plan]:
    """A plan for each SOC. No SOCs means the configured ones, and no patterns all operators."""
    return plans_of(planners(tree, socs, patterns))


def plans_of(chosen: Sequence["Planner"]) -> list[Plan]:
    plans = [planner.plan() for planner in chosen]
    for plan in plans:
        plan.warnings.extend(upstream_differences(plan))
    plans[0].warnings.extend(shared_script_warnings(plans))
    return plans


class Planner:
    """Plans one SOC, an operator at a time."""

    def __init__(self, tree: Tree, soc: str, patterns: Sequence[str]) -> None:
        self.read_at = time.time()
        self.tree = tree
        self.soc = soc
        self.complete = not patterns and tree.is_whole
        self._patterns, self._exclude = patterns, list[str]()
        self.warnings: list[str] = []
        self.ops_info = OpsInfo(tree, soc, self.warnings)
        self.rules = ModeRules(tree, soc, self.warnings)
        self._configured_flags = configured_flags(tree)
        self._names_in = cache(tree.operator_folders_in)
        self.selected = [
            declared
            for declared in self.ops_info.declarations
            if not patterns or self.matches(declared, patterns)
        ]

    def matches(self, declared: Declaration, patterns: Sequence[str]) -> bool:
        """A pattern with a slash is a folder, as a shell completes it, and selects the operators in it."""
        return any(
            declared.name in self._names_in(pattern) if "/" in pattern else declared.matches(pattern)
            for pattern in patterns
        )

    def narrow(self, patterns: Sequence[str], exclude: Sequence[str]) -> list[str]:
        """Keeps the operators that match a pattern, if there is any, and no exclusion. Returns the others."""

        def is_kept(declared: Declaration) -> bool:
            return self.matches(declared, patterns or ["*"]) and not self.matches(declared, exclude)

        left_out = [declared.type for declared in self.selected if not is_kept(declared)]
        self.selected = list(filter(is_kept, self.selected))
        self.complete &= not left_out
        self._patterns, self._exclude = patterns or self._patterns, [*self._exclude, *exclude]
        return left_out

    def plan(self) -> Plan:
        operators = [operator for declared in self.selected if (operator := self.operator(declared))]
        if not self.ops_info.declarations:
            self.warnings.append(f"{self.ops_info.path} has no section with {DYNAMIC_FLAG} = true.")
        return Plan(
            self.tree,
            self.soc,
            operators,
            self.warnings,
            self.complete,
            self.read_at,
            would_select=self._would_select,
        )

    def _would_select(self, name: str) -> bool:
        new = Declaration(name.replace("_", ""), name, name, name, name, name)
        return self.matches(new, self._patterns or ["*"]) and not self.matches(new, self._exclude)

    def operator(self, declared: Declaration) -> Operator | None:
        """None, with a warning, if the operator has no kernels."""
        self._check_names(declared)
        path = self.ops_info.config_file(declared, "_binary.json")
        source = read_binary_json(path) if path else None
        if source is None or not source.entries:
            reason = f"the op_list of {path} is empty" if source else f"it has no {declared.name}_binary.json"
            self.warnings.append(f"{declared.type} is skipped on {self.soc}: {reason}.")
            return None
        self._check_own_output(declared)
        key_ini = self.ops_info.config_file(declared, "_simplified_key.ini")
        return Operator(
            type=declared.type,
            name=declared.name,
            folder=declared.folder,
            list_name=declared.list_name,
            soc=self.soc,
            script=self._script(declared),
            binary_json=source.path,
            key_ini=key_ini,
            kernels=self._kernels(declared, source, self.rules.passes(declared.type, key_ini)),
        )

    def _kernels(self, declared: Declaration, source: BinaryJson, passes: list[Pass]) -> tuple[Kernel, ...]:
        check_kernel_count(len(source.entries) * len(passes), source.path)
        names_by_mode = [source.kernel_names(self.soc, f"_{one.mode}", one.impl_mode) for one in passes]
        source.check_names(names_by_mode)
        kernels: list[Kernel] = []
        for one, names in zip(passes, names_by_mode, strict=True):
            flags = self._flags(declared, one)
            documents = zip(names, source.documents(names), strict=True)
            kernels += (Kernel(name, one.mode, flags, document) for name, document in documents)
        return tuple(kernels)

    def _flags(self, declared: Declaration, one: Pass) -> dict[str, str]:
        flags = {
            "main_func": declared.function,
            "soc_version": chip_name(self.soc),
            "impl_mode": one.impl_mode,
            "simplified_key_mode": one.key_mode,
            "op_mode": "dynamic",
        }
        return {flag: value for flag, value in flags.items() if value is not None} | self._configured_flags

    def _script(self, declared: Declaration) -> Path:
        script = self.tree.tbe / "dynamic" / f"{declared.op_file}.py"
        if not script.is_file():
            raise InputError(f"{script}, the script of {declared.type}, is missing. Run `farm prepare`.")
        return script

    def _check_names(self, declared: Declaration) -> None:
        where = f"{self.ops_info.path}: [{declared.type}]"
        checked_name(declared.type, where)
        checked_name(declared.function, f"{where} opInterface.value")
        checked_list_name(declared.op_file, f"{where} opFile.value")
        checked_name(declared.name, f"{where} opFile.value")

    def _check_own_output(self, declared: Declaration) -> None:
        """Operators that are not selected count too, since this one would replace their files."""
        for other in self.ops_info.declarations:
            same_folder = other.folder == declared.folder
            if other is not declared and (same_folder or other.list_name == declared.list_name):
                first, second = sorted((declared.type, other.type))
                place = f"folder {other.folder}" if same_folder else f"list {other.list_name}.json"
                raise InputError(
                    f"{self.ops_info.path}: {first} and {second} would share the {place}. "
                    "Give each its own opFile.value."
                )


def planners(
    tree: Tree,
    socs: Sequence[str],
    patterns: Sequence[str],
    exclude: Sequence[str] = (),
    may_be_unconfigured: Callable[[str], bool] = lambda _: False,
) -> list[Planner]:
    """A pattern must match an operator, unless that `may_be_unconfigured`."""
    chosen = [Planner(tree, soc, patterns) for soc in _select_socs(tree, socs)]
    declarations = [declared for planner in chosen for declared in planner.ops_info.declarations]

    def is_unknown(pattern: str) -> bool:
        is_declared = any(chosen[0].matches(declared, [pattern]) for declared in declarations)
        return not (is_declared or may_be_unconfigured(pattern))

    for pattern in patterns:
        if is_unknown(pattern):
            limit = tree.cache.get(LIMIT)
            known = [(declared.type, declared.name) for declared in declarations]
            raise InputError(
                no_match(", ".join(planner.soc for planner in chosen), pattern, known)
                + (f" The cmake option {LIMIT} limits the tree to {limit}." if limit else "")
                + " A new operator must be prepared first."
            )
    for pattern in exclude:
        if is_unknown(pattern):
            hint = suggestion(pattern.strip("*"), {declared.type for declared in declarations})
            chosen[0].warnings.append(f"--exclude {pattern!r} matches no operator.{hint}")
    left_out = [op_type for planner in chosen for op_type in planner.narrow([], exclude)]
    if left_out and not any(planner.selected for planner in chosen) and not may_be_unconfigured("*"):
        raise InputError(all_excluded(exclude))
    return chosen


def no_match(where: str, pattern: str, known: Iterable[tuple[str, str]]) -> str:
    """`known` has each operator's type and its folder's name."""
    names = {name if "_" in pattern else op_type for op_type, name in known}
    hint = suggestion(pattern.strip("*"), names) or " `farm plan` lists them."
    return f"No operator of {where} matches {pattern!r}.{hint}"


def all_excluded(exclude: Sequence[str]) -> str:
    return f"--exclude {','.join(exclude)} leaves no operator. Exclude fewer."


def with_operators(plan: Plan, operators: Sequence[Operator]) -> Plan:
    complete = plan.complete and operators == plan.operators
    return replace(plan, operators=list(operators), complete=complete, is_emptied=not operators)


def shared_script_warnings(plans: Sequence[Plan]) -> list[str]:
    uses = Counter(operator.script for plan in plans for operator in plan.operators)
    shared = {script for script, count in uses.items() if count > 1}
    if not shared:
        return []
    socs = [plan.soc for plan in plans if any(operator.script in shared for operator in plan.operators)]
    others = f" and {len(shared) - 1} more" if len(shared) > 1 else ""
    return [
        f"{' and '.join(socs)} share the script {min(shared).name}{others}. A script holds the compile "
        "options of the SOC that was prepared last; for a release, build one SOC at a time with --prepare."
    ]


def _select_socs(tree: Tree, requested: Sequence[str]) -> list[str]:
    configured = tree.configured_socs()
    prepared = [soc for soc in tree.socs() if soc in configured or not configured]
    if tree.limit and not prepared:
        # None of its few operators need support the SOC.
        prepared = [soc for soc in configured if tree.ops_info(soc).is_file()]
    if not prepared:
        raise InputError(
            f"{tree.root} is not prepared: {tree.ops_info([*configured, '<soc>'][0])} is missing or empty. "
            "Pass --prepare to `farm submit`, or run `farm prepare`."
        )
    for soc in requested or configured:
        if short_name(soc) not in prepared:
            raise InputError(
                f"{tree.root} is not prepared for {soc!r}, only for {', '.join(prepared)}. "
                f"Pass --prepare to `farm submit`, or run `farm prepare --soc {short_name(soc)}`."
            )
    return list(dict.fromkeys(map(short_name, requested))) or prepared


def _dtypes_in(tensors: object) -> list[str]:
    """A dynamic input is a list of tensors, and an optional one may be null."""
    if isinstance(tensors, list):
        return [dtype for one in tensors for dtype in _dtypes_in(one)]
    return [str(tensors["dtype"])] if isinstance(tensors, dict) and "dtype" in tensors else []


def split(kernels: Sequence[Kernel], threads: int | None) -> list[list[Kernel]]:
    """Cuts each mode's kernels, in order, into at most `threads` runs; None gives one kernel per shard."""
    shards: list[list[Kernel]] = []
    for _, group in groupby(kernels, key=lambda kernel: (kernel.mode, kernel.flags)):
        run = list(group)
        size = math.ceil(len(run) / threads) if threads else 1
        shards += (run[start : start + size] for start in range(0, len(run), size))
    return shards
