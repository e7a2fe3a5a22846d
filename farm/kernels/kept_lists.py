"""Keeps an output root's lists while upstream writes its compile commands.

ops-nn's script deletes the list of every configured operator. Those that are not built next would then be
left out of the index.
"""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from farm.kernels.output_paths import LOCK
from farm.system.files import is_held_for_this_process, lock_file
from farm.system.removal import remove_tree

KEPT = ".farm/kept-lists"


@contextlib.contextmanager
def keeping_lists(root: Path, soc: str, say: Callable[[str], None]) -> Iterator[None]:
    lists, kept = root / "config" / soc, root / KEPT / soc
    with contextlib.ExitStack() as stack:
        if not is_held_for_this_process(root):
            holder = f"the preparing of its tree (process {os.getpid()})"
            lock = lock_file(
                root / LOCK, holder, lambda other: say(f"Waiting for {other}, which is writing to {root}.")
            )
            stack.callback(os.close, lock)
        put_lists_back(root, soc)
        if lists.is_dir():
            remove_tree(unfinished := kept.with_suffix(".new"))
            shutil.copytree(lists, unfinished).rename(kept)
        try:
            yield
        finally:
            put_lists_back(root, soc)


def put_lists_back(root: Path, soc: str) -> None:
    """Whoever takes the root's lock calls this, in case the last holder was killed."""
    lists, kept = root / "config" / soc, root / KEPT / soc
    for path in kept.glob("*.json"):
        if lists.is_dir() and not (lists / path.name).exists():
            path.rename(lists / path.name)
    remove_tree(kept)
