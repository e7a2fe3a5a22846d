"""Prepares a tree in the way that the settings ask for."""

import math
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from farm.cann.compiler.environment import toolkit_environment
from farm.cann.names import checked_name
from farm.cann.parsing import read_text
from farm.cann.prepare.cmake import DEFAULT_TARGETS, CmakePreparer
from farm.cann.prepare.cmake_options import CmakeOptions
from farm.cann.prepare.record import drop_unfinished_record
from farm.cann.prepare.staleness import StaleKind
from farm.cann.socs import CHIPS, short_name
from farm.cann.tree import CMAKE_LISTS, Tree, open_tree
from farm.errors import InputError, suggestion
from farm.settings import Settings, for_soc
from farm.simulator.demo_tree import is_demo, refresh_copies
from farm.system.commands import Commands
from farm.system.files import LOCKED_TREE
from farm.system.host import allowed_cores


def prepare_tree(
    root: Path, socs: Sequence[str], settings: Settings, say: Callable[[str], None]
) -> set[StaleKind]:
    """Returns the kinds of stale file that are only worth a warning afterwards."""
    if is_demo(root):
        refresh_copies(root)
        return set()
    tree, env = open_tree(root, settings.profile), toolkit_environment(settings.toolkit_env)
    socs = [_checked_soc(soc, tree) for soc in dict.fromkeys(map(short_name, socs))]
    jobs = {"CMAKE_BUILD_PARALLEL_LEVEL": str(len(allowed_cores()))}
    commands = Commands(math.inf, jobs | env | {LOCKED_TREE: str(root)})
    if settings.prepare and os.environ.get(LOCKED_TREE) != str(root):
        for command in _commands_for(settings.prepare, socs or tree.configured_socs()):
            commands.run(command, root)
        drop_unfinished_record(tree)
        # make knows better than file times do which sources the library has.
        return {"library"}
    if not shutil.which("cmake", path=env.get("PATH")):
        raise InputError("Preparing needs cmake, which is not on PATH. Install it: sudo apt install cmake")

    def run(command: Sequence[str]) -> None:
        try:
            commands.run(command, root)
        except InputError as error:
            raise InputError(f"Cannot prepare {root}: {error} {_advice(command, env)}") from None

    options = CmakeOptions(tree, settings.cmake_args, env.get("ASCEND_HOME_PATH"))
    return CmakePreparer(tree, options, settings.prepare_targets or DEFAULT_TARGETS, run, say).prepare(socs)


def _commands_for(command: Sequence[str], socs: Sequence[str]) -> list[tuple[str, ...]]:
    if not socs and for_soc(command, "") != list(command):
        raise InputError(
            "The setting `prepare` has {soc}, and the tree is not configured for one. Pass --soc."
        )
    return list(dict.fromkeys(tuple(for_soc(command, soc)) for soc in socs or [""]))


def _checked_soc(soc: str, tree: Tree) -> str:
    """A misspelt SOC would cost the prepared tree, and minutes of configuring."""
    lists = tree.root / CMAKE_LISTS
    is_known = soc in CHIPS or soc in tree.configured_socs()
    if (
        not is_known
        and (hint := suggestion(soc, CHIPS))
        and lists.is_file()
        and soc not in read_text(lists, "replace")
    ):
        raise InputError(f"Neither farm nor {lists} knows the SOC {soc!r}.{hint}")
    return checked_name(soc, "--soc")


def _advice(command: Sequence[str], env: dict[str, str]) -> str:
    if "--build" in command:
        return "If the target is unknown, no operator may support this SOC; a fork can set `prepare_targets`."
    if not env.get("ASCEND_HOME_PATH"):
        return "ASCEND_HOME_PATH is not set: source the toolkit's set_env.sh first."
    return "The setting `cmake_args` adds options, and `prepare` names a command to run instead."
