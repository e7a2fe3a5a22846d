"""Builds cmake's targets, so that none runs twice.

Most of upstream's targets always run, and each `cmake --build` would run again all that its target needs.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, Protocol

from farm.cann.parsing import read_text
from farm.cann.prepare.copies import remove_generated
from farm.cann.prepare.include_graph import reachable
from farm.cann.tree import Tree

DEFAULT_TARGETS = ("gen_bin_scripts", "ophost_{project}", "prepare_binary_compile_{soc}")
LIBRARY_TARGET, COMMANDS_TARGET = "ophost", "prepare_binary_compile_"
# The others exist only if some operator supports the SOC. This one writes the ops-info that says so.
_OPS_INFO_TARGET = "ascendc_impl_gen"
_ALL_RULES = "CMakeFiles/Makefile2"
_RULE = re.compile(r"^(\S*CMakeFiles/([^/\s]+)\.dir/all):[ \t]*(\S*)", re.MULTILINE)
# The last is the user's own way to prepare.
Phase = Literal["configure", "build", "command"]


class Runner(Protocol):
    jobs: int

    def run(self, command: Sequence[str], folder: Path, phase: Phase) -> None:
        """It raises if the command fails."""

    def keeping_lists(self, root: Path, soc: str) -> contextlib.AbstractContextManager[None]:
        """For a command that may delete the lists in an output root."""


def target_names(tree: Tree, targets: Sequence[str], socs: Sequence[str]) -> list[str]:
    names = (
        one.replace("{project}", tree.project).replace("{soc}", soc)
        for one in targets
        for soc in socs or [""]
    )
    return list(dict.fromkeys(names))


def build_targets(tree: Tree, targets: Sequence[str], socs: Sequence[str], runner: Runner) -> None:
    for names, command in _commands(tree, target_names(tree, targets, socs), runner.jobs):
        with contextlib.ExitStack() as stack:
            if names[0].startswith(COMMANDS_TARGET):
                soc = names[0].removeprefix(COMMANDS_TARGET)
                stack.enter_context(runner.keeping_lists(tree.output_root(soc), soc))
                # Upstream adds to its command lists, and never takes a line out.
                remove_generated(tree.commands_folder(soc))
            runner.run(command, tree.build, "build")


def _commands(tree: Tree, names: Sequence[str], jobs: int) -> Iterator[tuple[list[str], list[str]]]:
    """Each with the targets that it builds."""
    file = tree.build / _ALL_RULES
    rules, needs = {}, defaultdict[str, set[str]](set)
    for rule, name, needed in _RULE.findall(read_text(file, "surrogateescape") if file.is_file() else ""):
        rules[name] = rule
        needs[rule].update(filter(None, [needed]))
    if tree.limit and _OPS_INFO_TARGET in rules and DEFAULT_TARGETS[0] not in rules:
        names = [_OPS_INFO_TARGET]
    done: set[str] = set()
    for together in _stages(names):
        is_serial = together[0].startswith(COMMANDS_TARGET) and tree.profile.writes_commands_serially
        parallel = str(1 if is_serial else jobs)
        if not rules.keys() >= set(together):
            yield together, ["cmake", "--build", ".", "--parallel", parallel, "--target", *together]
            continue
        goals = [rules[name] for name in together]
        wanted = reachable(goals, needs.__getitem__)
        skipped = (f"--old-file={rule}" for rule in sorted(wanted & done))
        yield (
            together,
            [
                tree.cache.get("CMAKE_MAKE_PROGRAM", "make"),
                "-f",
                _ALL_RULES,
                f"-j{parallel}",
                *goals,
                *skipped,
            ],
        )
        done |= wanted
        needs.update((rule, set()) for rule in wanted)


def _stages(names: Sequence[str]) -> list[list[str]]:
    """Scripts are generated while the library compiles. The order of any other targets may matter."""
    stages: list[list[str]] = []
    for name in names:
        if name.startswith(LIBRARY_TARGET) and stages[-1:] == [[DEFAULT_TARGETS[0]]]:
            stages[-1].append(name)
        else:
            stages.append([name])
    return stages
