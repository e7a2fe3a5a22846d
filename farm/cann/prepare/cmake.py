"""Does the work of preparing, with a repository's own cmake.

Most of upstream's rules depend on a stamp file and not on their inputs, so building the targets again only
copies sources and rebuilds the tiling library. The rest is deleted and made anew when its sources change.
"""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from farm.cann.prepare.copies import copy_again, remove_generated
from farm.cann.prepare.record import RECORD_NAME
from farm.cann.prepare.record_writer import RecordWriter
from farm.cann.prepare.state import TreeState
from farm.cann.prepare.targets import Runner, build_targets
from farm.cann.prepare.work import Work
from farm.cann.tree import CMAKE_CACHE, Tree, open_tree
from farm.errors import Exit, FarmError
from farm.system.files import write_atomically


class Configuration(NamedTuple):
    arguments: Sequence[str]
    # Those of them that come from the toolkit's path and from the settings.
    wanted: Sequence[str]
    # The units that users have selected, the latest first. None for the whole tree.
    selection: list[str] | None


def configure_and_build(
    state: TreeState,
    configuration: Configuration,
    work: Work,
    profile: str | None,
    runner: Runner,
) -> None:
    tree, writer = state.tree, RecordWriter(state)
    writer.begin_configuring(configuration.wanted, work.targets, configuration.selection)
    _follow_move(tree)
    _remove_what_is_generated(tree)
    command = ["cmake", "-S", str(tree.root), "-B", str(tree.build), "--no-warn-unused-cli"]
    runner.run([*command, *configuration.arguments], tree.root, "configure")
    tree = open_tree(tree.root, profile)
    writer.configured(tree, configuration.wanted)
    _build(tree, work, writer, profile, runner)


def update(state: TreeState, work: Work, profile: str | None, runner: Runner) -> None:
    """For a tree that needs no configuring."""
    tree = state.tree
    if work.outdates_commands:
        for soc in tree.configured_socs():
            remove_generated(tree.commands_folder(soc))
    copy_again(work.copies)
    if work.targets:
        writer = RecordWriter(state)
        writer.begin_building()
        _build(tree, work, writer, profile, runner)


def _build(tree: Tree, work: Work, writer: RecordWriter, profile: str | None, runner: Runner) -> None:
    try:
        build_targets(tree, work.targets, tree.configured_socs(), runner)
    except FarmError as error:
        if error.exit_code == Exit.FAILED:
            writer.failed(work.units)
        raise
    writer.finish(open_tree(tree.root, profile))


def _remove_what_is_generated(tree: Tree) -> None:
    # The library goes too: with fewer objects and none newer, make would keep it.
    for path in [*tree.tbe.iterdir(), tree.build / "autogen", *tree.build.glob("binary/*/gen"), tree.library]:
        if path.name != RECORD_NAME:
            remove_generated(path)


def _follow_move(tree: Tree) -> None:
    """cmake refuses a cache that names another folder, and its makefiles would build in that one."""
    if former := tree.former_root:
        whole_path = re.compile(re.escape(os.fsencode(former)) + rb"(?=[/;\s]|$)")
        for cache in (tree.root / CMAKE_CACHE, *tree.root.glob("build/_deps/*/CMakeCache.txt")):
            write_atomically(cache, whole_path.sub(lambda _: os.fsencode(tree.root), cache.read_bytes()))
