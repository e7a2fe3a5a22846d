"""The locks on trees and on the folders that farm writes.

A lock belongs to the folder itself, not to a path. No process waits for a lock that it holds already,
or that the farm whose command it is holds.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from farm.journal import Wait
from farm.publish.manifest import RECORDS
from farm.store.journals import BUILD_ID
from farm.system.files import is_same_file
from farm.waits import waiting

LOCK = f"{RECORDS}/lock"
# Names the trees and folders that a farm holds while it runs a command, a line each.
HELD = "FARM_HELD_TREES"
# Where builds publish within a tree, unless --output names another place.
OUTPUT_FOLDERS = ("build/binary", "build/simulated")
POLL_SECONDS = 0.1
Say = Callable[[str], None]

_held = os.environ.get(HELD, "").splitlines()


class Busy(Exception):
    """Another process holds the folder. The message names that process, if it has said who it is."""


def held_variable() -> dict[str, str]:
    """For the environment of a command that may run farm."""
    return {HELD: "\n".join(_held)}


@contextlib.contextmanager
def folder_lock(folder: Path, holder: str) -> Iterator[bool]:
    """Raises Busy instead of waiting. Yields whether the lock is new, so that nobody is writing there."""
    (folder / RECORDS).mkdir(parents=True, exist_ok=True)
    with _opened(folder / LOCK, os.O_RDWR | os.O_CREAT) as lock:
        if is_new := _try_to_lock(lock, fcntl.LOCK_EX):
            # The lock works without a name, as it must on a full disk.
            with contextlib.suppress(OSError):
                os.ftruncate(lock, os.write(lock, holder.encode()))
        elif not _is_held(folder):
            other = os.read(lock, 1000).decode(errors="replace")
            raise Busy(other and f"Waiting for {other}, which is writing to {folder}.")
        with _holding(folder):
            yield is_new


def take_all(
    locks: Sequence[Callable[[], contextlib.AbstractContextManager[object]]], say: Say
) -> contextlib.ExitStack:
    """Waits until all are free at once. It holds none meanwhile, so two builds never wait for each other."""
    with waiting(say) as announce:
        while True:
            try:
                with contextlib.ExitStack() as taken:
                    for lock in locks:
                        taken.enter_context(lock())
                    return taken.pop_all()
            except Busy as busy:
                if str(busy):
                    announce(_wait_for_lock(str(busy)))
            time.sleep(POLL_SECONDS)


@contextlib.contextmanager
def tree_lock(root: Path, say: Say, *, alone: bool) -> Iterator[Callable[[Say], bool]]:
    """Several builds may read a tree at once, but none while it is prepared or a nightly holds it.

    The folder itself is locked, since a prepare command may delete any file under build/.
    With what this yields, a reader takes the tree for itself. That returns whether others came first.
    """
    is_held = _is_held(root)
    with _opened(root, os.O_RDONLY) as folder, _holding(root):

        def take(say: Say, kind: int = fcntl.LOCK_EX) -> bool:
            reason = f"Waiting for another farm command, which is using {root}."
            return not is_held and _wait_to_lock(folder, kind, say, reason)

        take(say, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield take


def publishing_in(tree: Path) -> contextlib.ExitStack:
    """For a build whose output is in its tree. It must take this while it still has the tree's lock."""
    stack = contextlib.ExitStack()
    with contextlib.suppress(OSError):
        fcntl.flock(stack.enter_context(_opened(tree / "build", os.O_RDONLY)), fcntl.LOCK_SH)
    return stack


def wait_for_publishing_in(tree: Path, say: Say) -> None:
    """For before a user's command, which may delete the tree's output. The tree's lock must be held alone."""
    for lock in (path for name in OUTPUT_FOLDERS for path in tree.glob(f"{name}/*/bin/{LOCK}")):
        with contextlib.suppress(OSError):
            take_all([partial(folder_lock, lock.parents[1], "")], say).close()
    # This also finds builds that have yet to get their root, or that were given another one in the tree.
    with contextlib.suppress(OSError), _opened(tree / "build", os.O_RDONLY) as folder:
        _wait_to_lock(folder, fcntl.LOCK_EX, say, f"Waiting for a build that publishes in {tree}.")


def _is_held(folder: Path) -> bool:
    return any(is_same_file(folder, held) for held in list(_held))


@contextlib.contextmanager
def _holding(folder: Path) -> Iterator[None]:
    _held.append(path := os.path.realpath(folder))
    try:
        yield
    finally:
        _held.remove(path)


@contextlib.contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _try_to_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # Some network file systems have no locks. A build's last check then finds any interference.
    return True


def _wait_to_lock(descriptor: int, kind: int, say: Say, reason: str) -> bool:
    """Returns whether it had to wait."""
    if must_wait := not _try_to_lock(descriptor, kind):
        with waiting(say) as announce:
            announce(_wait_for_lock(reason))
            fcntl.flock(descriptor, kind)
    return must_wait


def _wait_for_lock(reason: str) -> Wait:
    return Wait(cause="lock", reason=reason, cure="Let it end, or stop it.", builds=BUILD_ID.findall(reason))
