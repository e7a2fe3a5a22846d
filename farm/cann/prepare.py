"""Runs the cmake targets that refresh a tree's scripts, source copies and tiling library."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence

from farm.cann.tree import Tree
from farm.errors import InputError

DEFAULT_TARGETS = ("gen_bin_scripts", "ophost_{project}", "prepare_binary_compile_{soc}")
_STDERR = 2


def prepare(tree: Tree, socs: Sequence[str], targets: Sequence[str]) -> None:
    if not shutil.which("cmake"):
        raise InputError("--prepare needs cmake, which is not on PATH. Install it: sudo apt install cmake")
    for target in _expanded(targets, tree.project, socs):
        _build(tree, target)


def _expanded(targets: Sequence[str], project: str, socs: Sequence[str]) -> list[str]:
    names = []
    for target in targets:
        name = target.replace("{project}", project)
        names += [name.replace("{soc}", soc) for soc in socs] if "{soc}" in name else [name]
    return list(dict.fromkeys(names))


def _build(tree: Tree, target: str) -> None:
    command = ["cmake", "--build", str(tree.build), "--target", target]
    env = {"CMAKE_BUILD_PARALLEL_LEVEL": str(len(os.sched_getaffinity(0))), **os.environ}
    status = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, stdout=_STDERR).returncode
    if status:
        raise InputError(
            f"Cannot prepare {tree.root}: `{shlex.join(command)}` exited with {status}; its output is above. "
            "If the target is unknown, configure the tree with -DENABLE_BINARY=TRUE "
            "-DASCEND_COMPUTE_UNIT=<soc>, or name others in the setting `prepare_targets`."
        )
