"""Chooses how a tree is prepared for a selection: by a user's command, by its own cmake, or as the demo."""

import shutil
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass

from farm.cann.names import checked_name
from farm.cann.parsing import read_text
from farm.cann.prepare.awk import link_gnu_awk
from farm.cann.prepare.cmake import Configuration, configure_and_build, update
from farm.cann.prepare.copies import outdated_copies
from farm.cann.prepare.limit import limiting_options, with_earlier_selection
from farm.cann.prepare.record import drop_unfinished_record
from farm.cann.prepare.staleness import StaleKind, Staleness
from farm.cann.prepare.state import TreeState
from farm.cann.prepare.targets import DEFAULT_TARGETS, build_targets, target_names
from farm.cann.prepare.work import Work, find_work
from farm.cann.socs import CHIPS
from farm.cann.tree import CMAKE_LISTS
from farm.errors import InputError, suggestion
from farm.kernels.prepare_runner import PrepareRunner
from farm.kernels.selection import Selection
from farm.settings import for_soc
from farm.simulator.demo_tree import is_demo, missing_demo_file, refresh_demo
from farm.system.text import counted, listed

# A source may be edited while cmake runs.
MAX_ROUNDS = 3


@dataclass(frozen=True)
class Preparation:
    # Such as "configure it for Add", and a sentence that gives the reason.
    what: str
    why: str
    run: Callable[[PrepareRunner], None]
    # It starts no program, and changes nothing but copies.
    only_copies: bool = False
    # The user's own command or targets run once. What they leave stale in these ways is only a warning.
    is_the_users: bool = False
    tolerated: Set[StaleKind] = frozenset()


def needed_preparation(selection: Selection, *, wants_commands: bool = False) -> Preparation | None:
    """`wants_commands` asks for upstream's list of compile commands too, which a build does not need."""
    if not selection.may_prepare:
        return None
    tree = selection.state.tree
    if is_demo(tree.root):
        return _as_demo(selection)
    _check_socs(selection)
    if selection.needs_nothing:
        return None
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
    state, units = selection.state, selection.units
    work = find_work(state, units, selection.socs, selection.options, targets, wants_commands=wants_commands)
    if work.configures:
        return _by_configuring(selection, work)
    return _by_updating(selection, work) if work.reason else None


def prepare(
    selection: Selection, preparation: Preparation, runner: PrepareRunner, *, wants_commands: bool = False
) -> Selection:
    """Returns the selection in the tree as that leaves it."""
    for _ in range(MAX_ROUNDS):
        runner.note(f"farm will {preparation.what}. {preparation.why}")
        selection.state.files.save_memo()
        if preparation.is_the_users:
            runner.wait_for_other_builds()
        with runner.writing():
            preparation.run(runner)
        if preparation.only_copies:
            return selection.after_copying()
        selection = selection.after_preparing()
        if preparation.is_the_users or not (
            more := needed_preparation(selection, wants_commands=wants_commands)
        ):
            break
        preparation = more
    return selection


def _check_socs(selection: Selection) -> None:
    """A misspelt SOC would cost the prepared tree, and minutes of configuring."""
    tree, lists = selection.state.tree, selection.state.tree.root / CMAKE_LISTS
    for soc in set(selection.socs) - {*CHIPS, *tree.configured_socs()}:
        hint = suggestion(soc, CHIPS)
        if hint and lists.is_file() and soc not in read_text(lists, "replace"):
            raise InputError(f"Neither farm nor {lists} knows the SOC {soc!r}.{hint}")
        checked_name(soc, "--soc")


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
    if not (why := _why_run(selection)):
        return None
    if not socs and for_soc(command, "") != list(command):
        raise InputError(
            "The setting `prepare` has {soc}, and the tree is not configured for one. Pass --soc."
        )

    def run(runner: PrepareRunner) -> None:
        for words in dict.fromkeys(tuple(for_soc(command, soc)) for soc in socs or [""]):
            runner.run(words, tree.root, "command")
        drop_unfinished_record(tree)

    return Preparation("run the command of the setting `prepare`", why, run, is_the_users=True)


def _why_run(selection: Selection) -> str:
    """For the user's own command or targets, of which farm cannot run only a part."""
    state = selection.state
    if selection.request.preparing == "always":
        return "--prepare asks for it."
    if not selection.has_ops_info():
        return "It is not prepared."
    if unconfigured := selection.describe_unconfigured():
        return unconfigured
    socs, units = selection.built_socs, selection.units
    stale = Staleness(state).of_products(
        lambda unit: units is None or unit in units, list(map(state.tree.ops_info, socs))
    )
    return next((one.message for one in stale), "") or _first_cause(state, units, socs)


def _first_cause(state: TreeState, units: Set[str] | None, socs: Sequence[str]) -> str:
    return next((one.cause for one in outdated_copies(state, units, socs)), "")


def _builds_only_its_targets(selection: Selection, targets: list[str]) -> bool:
    """What farm could not make again, it must not delete: a user's own targets may make only a part."""
    tree, record, socs = selection.state.tree, selection.state.saved_record, selection.socs
    if not tree.project or tree.former_root or not selection.options.are_in_cache():
        return False
    if tree.configured_socs() and not set(socs) <= set(tree.configured_socs()):
        return False
    is_farms = record and (record.targets == targets or not record.is_finished)
    return len(socs) > 1 or bool(tuple(targets) != DEFAULT_TARGETS and not is_farms and tree.socs())


def _by_targets(selection: Selection, targets: list[str]) -> Preparation | None:
    tree = selection.state.tree
    socs = selection.built_socs
    if not (why := _why_run(selection)):
        return None

    def run(runner: PrepareRunner) -> None:
        _set_up_cmake(selection, runner)
        build_targets(tree, targets, socs, runner)

    return Preparation(
        f"build {', '.join(target_names(tree, targets, socs))}",
        why,
        run,
        is_the_users=True,
        tolerated={"copy", "rules"},
    )


def _by_configuring(selection: Selection, work: Work) -> Preparation:
    state, options, units = selection.state, selection.options, selection.units
    # A whole tree, once it is asked for, replaces the limit that the user has given cmake.
    users = set() if units is None else selection.limit_in_cache
    chosen = None if units is None else with_earlier_selection(state, units, within=options.limit)
    # One that was deleted is still in the ops-info. Only the user's own names are left for cmake to judge.
    named = {unit for unit in chosen or () if unit in state.units.all or unit in options.limit} | users

    def run(runner: PrepareRunner) -> None:
        _set_up_cmake(selection, runner)
        socs = (f"-DASCEND_COMPUTE_UNIT={soc}" for soc in selection.socs)
        arguments = [
            *options.arguments(),
            *limiting_options(state, None if units is None else named, users),
            *socs,
        ]
        configuration = Configuration(arguments, options.wanted, chosen)
        configure_and_build(state, configuration, work, selection.settings.profile, runner)

    names = listed([state.units.label(unit) for unit in dict.fromkeys([*(chosen or ()), *sorted(users)])])
    return Preparation(f"configure it for {names or 'all operators'}", work.reason, run)


def _by_updating(selection: Selection, work: Work) -> Preparation:
    state = selection.state

    def run(runner: PrepareRunner) -> None:
        if work.targets:
            _set_up_cmake(selection, runner)
        for mismatch in work.copies:
            runner.note(str(mismatch))
        update(state, work, selection.settings.profile, runner)

    names = target_names(state.tree, work.targets, selection.socs)
    parts = [f"update {counted(len(work.copies), 'copied file')}"] if work.copies else []
    parts += [f"build {', '.join(names)}"] if names else []
    what = " and ".join(parts) or "delete upstream's list of compile commands"
    return Preparation(what, work.reason, run, only_copies=not names)


def _set_up_cmake(selection: Selection, runner: PrepareRunner) -> None:
    state = selection.state
    if not shutil.which("cmake", path=state.env.get("PATH")):
        raise InputError("Preparing needs cmake, which is not on PATH. Install it: sudo apt install cmake")
    runner.variables.update(link_gnu_awk(state))
