"""Chooses how a tree is prepared for a selection: by a user's command, by its own cmake, or as the demo."""

import shutil
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass

from farm.cann.prepare.awk import path_with_able_awk
from farm.cann.prepare.cmake import CmakeRun, build_targets
from farm.cann.prepare.copies import outdated_copies
from farm.cann.prepare.limit import limiting_options, with_earlier_selection
from farm.cann.prepare.record import drop_unfinished_record
from farm.cann.prepare.staleness import StaleKind, Staleness
from farm.cann.prepare.state import TreeState
from farm.cann.prepare.targets import DEFAULT_TARGETS, LIBRARY_TARGET, target_names
from farm.cann.prepare.work import Work, find_work
from farm.cann.tree import CMAKE_LISTS
from farm.errors import InputError
from farm.kernels.prepare_shell import Shell
from farm.kernels.selection import Selection, describe_names
from farm.settings import for_soc
from farm.simulator.demo_tree import is_demo, missing_demo_file, refresh_demo
from farm.system.text import counted

# A source may be edited while cmake runs.
MAX_ROUNDS = 3


@dataclass(frozen=True)
class Preparation:
    # Such as "configure it for Add", and a sentence that gives the reason.
    what: str
    why: str
    run: Callable[[Shell], None]
    # It starts no program, and changes nothing but copies.
    only_copies: bool = False
    # It is the user's own way, and what it leaves stale in these ways is only worth a warning.
    tolerated: Set[StaleKind] = frozenset()


def needed_preparation(selection: Selection, *, wants_commands: bool = False) -> Preparation | None:
    """`wants_commands` asks for upstream's list of compile commands too, which a build does not need."""
    if not selection.is_refreshed:
        return None
    tree = selection.state.tree
    if is_demo(tree.root):
        return _as_demo(selection)
    selection.check_socs()
    if selection.command:
        return _by_command(selection, selection.command)
    if not (tree.root / CMAKE_LISTS).is_file():
        raise InputError(
            f"{tree.root} has no {CMAKE_LISTS}, so cmake cannot prepare it. Name the repository "
            "with --tree, or a command in the setting `prepare`."
        )
    targets = list(selection.settings.prepare_targets or DEFAULT_TARGETS)
    if _builds_only_its_targets(selection, targets):
        return _by_targets(selection, targets)
    if selection.socs[1:]:
        raise InputError(
            f"{tree.root} cannot be prepared for {' and '.join(selection.socs)} at once: its scripts and its "
            "tiling library serve one SOC. Run this once for each, with --soc. The others' kernels stay."
        )
    if selection.needs_nothing:
        return None
    state, units = selection.state, selection.units
    work = find_work(state, units, selection.socs, selection.options, targets, wants_commands=wants_commands)
    if work.configures:
        return _by_configuring(selection, work)
    return _by_updating(selection, work) if work.reason else None


def prepare(
    selection: Selection, preparation: Preparation, shell: Shell, *, wants_commands: bool = False
) -> Selection:
    """Returns the selection in the tree as that leaves it."""
    needed: Preparation | None = preparation
    for _ in range(MAX_ROUNDS):
        if needed:
            shell.note(f"farm will {needed.what}. {needed.why}")
            selection.state.files.save_memo()
            with shell.writing():
                needed.run(shell)
            selection = selection.after_copying() if needed.only_copies else selection.after_preparing()
            is_last = needed.only_copies or needed.tolerated
            needed = None if is_last else needed_preparation(selection, wants_commands=wants_commands)
    return selection


def _as_demo(selection: Selection) -> Preparation | None:
    state = selection.state
    missing = missing_demo_file(state.tree.root)
    why = f"{missing} is missing." if missing else _first_cause(state, None, state.tree.socs())
    return (
        Preparation("copy its sources", why, lambda _: refresh_demo(state.tree.root), not missing)
        if why
        else None
    )


def _by_command(selection: Selection, command: Sequence[str]) -> Preparation | None:
    tree, socs = selection.state.tree, selection.socs
    if not (
        why := "--prepare asks for it." if selection.request.preparing == "always" else _why_stale(selection)
    ):
        return None
    if not socs and for_soc(command, "") != list(command):
        raise InputError(
            "The setting `prepare` has {soc}, and the tree is not configured for one. Pass --soc."
        )

    def run(shell: Shell) -> None:
        for words in dict.fromkeys(tuple(for_soc(command, soc)) for soc in socs or [""]):
            shell.run(words, tree.root)
        drop_unfinished_record(tree)

    # make knows better than file times do which sources the library has.
    return Preparation("run the command of the setting `prepare`", why, run, tolerated={"library"})


def _why_stale(selection: Selection) -> str:
    state = selection.state
    if not selection.has_ops_info():
        return "It is not prepared."
    if missing := selection.not_configured():
        return f"It is not configured for {describe_names(missing)}."
    socs, units = selection.socs or state.tree.socs(), selection.units
    stale = Staleness(state).of_products(
        lambda unit: units is None or unit in units, list(map(state.tree.ops_info, socs))
    )
    return next((one.message for one in stale), "") or _first_cause(state, units, socs)


def _first_cause(state: TreeState, units: Set[str] | None, socs: Sequence[str]) -> str:
    return next((one.cause for one in outdated_copies(state, units, socs)), "")


def _builds_only_its_targets(selection: Selection, targets: list[str]) -> bool:
    """What farm could not make again, it must not delete: a user's own targets may make only a part."""
    tree, record, socs = selection.state.tree, selection.state.last_record, selection.socs
    if not tree.project or tree.former_root or not selection.options.are_in_cache():
        return False
    if tree.configured_socs() and not set(socs) <= set(tree.configured_socs()):
        return False
    is_farms = record and (record.targets == targets or record.stage != "finished")
    return len(socs) > 1 or bool(tuple(targets) != DEFAULT_TARGETS and not is_farms and tree.socs())


def _by_targets(selection: Selection, targets: list[str]) -> Preparation | None:
    tree = selection.state.tree
    socs = selection.socs or tree.socs()
    if not (
        why := "--prepare asks for it." if selection.request.preparing == "always" else _why_stale(selection)
    ):
        return None

    def run(shell: Shell) -> None:
        _set_up_cmake(selection, shell)
        build_targets(tree, targets, socs, shell.jobs, shell.run)

    tolerated: set[StaleKind] = {"copy", "rules"}
    if any(LIBRARY_TARGET in target for target in targets):
        tolerated.add("library")
    return Preparation(f"build {', '.join(target_names(tree, targets, socs))}", why, run, tolerated=tolerated)


def _by_configuring(selection: Selection, work: Work) -> Preparation:
    state, options, units = selection.state, selection.options, selection.units
    # A whole tree, once it is asked for, replaces the limit that the user has given cmake.
    users = set() if units is None or options.limit else selection.users_limit
    chosen = None if units is None else with_earlier_selection(state, units, within=options.limit)
    # One that was deleted is still in the ops-info. Only the user's own names are left for cmake to judge.
    named = {unit for unit in chosen or () if unit in state.units.all or unit in options.limit} | users

    def run(shell: Shell) -> None:
        _set_up_cmake(selection, shell)
        socs = (f"-DASCEND_COMPUTE_UNIT={soc}" for soc in selection.socs)
        arguments = [*options.arguments(), *limiting_options(state, named, users), *socs]
        cmake = CmakeRun(state, selection.settings.profile, shell.jobs, shell.run)
        cmake.configure(arguments, options.wanted, work.targets, chosen)

    names = describe_names(
        [state.units.label(unit) for unit in dict.fromkeys([*(chosen or ()), *sorted(users)])]
    )
    return Preparation(f"configure it for {names or 'all operators'}", work.reason, run)


def _by_updating(selection: Selection, work: Work) -> Preparation:
    state = selection.state

    def run(shell: Shell) -> None:
        if work.targets:
            _set_up_cmake(selection, shell)
        for mismatch in work.copies:
            shell.note(str(mismatch))
        CmakeRun(state, selection.settings.profile, shell.jobs, shell.run).update(work)

    names = target_names(state.tree, work.targets, selection.socs)
    parts = [f"update {counted(len(work.copies), 'copied file')}"] * bool(work.copies)
    parts += [f"build {', '.join(names)}"] * bool(names)
    return Preparation(" and ".join(parts) or "delete that list", work.reason, run, only_copies=not names)


def _set_up_cmake(selection: Selection, shell: Shell) -> None:
    state = selection.state
    if not shutil.which("cmake", path=state.env.get("PATH")):
        raise InputError("Preparing needs cmake, which is not on PATH. Install it: sudo apt install cmake")
    shell.variables.update(path_with_able_awk(state))
