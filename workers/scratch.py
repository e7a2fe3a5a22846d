"""A worker's scratch folder, `<root>/host-<id>/<name>.runs/<run>`, and the removal of those that are left.

The lock `<name>.lock` beside it says whether the worker lives, but only on its own host: NFS may keep each
host's locks apart. So a worker also keeps its folder's time fresh, and other hosts go by that.
"""

import contextlib
import fcntl
import itertools
import os
import re
import secrets
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from farm.action import digest_of
from farm.errors import FarmError, InputError
from farm.settings import Settings
from farm.system.files import PLAIN_FOLDER, own_folder
from farm.system.guardian import kill_within
from farm.system.removal import remove_tree

# The compiler puts paths, unquoted, into a makefile and a shell.
_PLAIN_PATH = re.compile(r"[A-Za-z0-9_./+-]+")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
# Far more than the clocks of two hosts differ.
ABANDONED_AFTER_SECONDS = 24 * 3600


@dataclass(frozen=True)
class Scratch:
    root: Path
    name: str
    # The same at each start of this worker until its host reboots, and unlike any other worker's.
    origin: str
    # This run's own, so that the guardian of an earlier run cannot remove it.
    folder: Path
    lock: int

    def renew(self) -> None:
        """Marks the folder as in use, and removes those that nobody has marked for a day."""
        os.utime(self.folder)
        # Releases before 0.3 have no folder for the host.
        for runs in (*self.root.glob("*.runs"), *self.root.glob("host-*/*.runs")):
            with contextlib.suppress(OSError):
                if _remove_if_abandoned(runs) and runs.parent != self.root:
                    runs.parent.rmdir()

    def release(self) -> None:
        remove_tree(self.folder)
        os.close(self.lock)


def scratch_root(settings: Settings) -> Path:
    root = (settings.scratch or settings.home / "scratch").resolve()
    if _PLAIN_PATH.fullmatch(str(root)):
        return root
    if settings.scratch:
        raise InputError(
            f"The scratch folder {root} has a space or a special character, which the compiler cannot use. "
            "Set FARM_SCRATCH to a plain path."
        )
    return PLAIN_FOLDER.resolve()


def host_folders(settings: Settings) -> list[Path]:
    """This host's folder in the scratch folder, which may not exist yet, and those of other hosts."""
    root = scratch_root(settings)
    return [root / f"host-{_host_id()}", *root.glob("host-*")]


def take_scratch(root: Path, name: str, *, numbered: bool, skip: int = 0) -> Scratch:
    """Locks the name and clears what an earlier run left. If `numbered`, a busy name becomes name-2."""
    try:
        own_folder(root)
        for number in itertools.count(1 + skip):
            if scratch := _take(root, name if number == 1 else f"{name}-{number}"):
                scratch.renew()
                return scratch
            if not numbered:
                break
    except OSError as error:
        raise FarmError(f"Cannot use {root} for scratch: {error.strerror}. Set FARM_SCRATCH.") from error
    raise InputError(f"A worker named {name} is already running on this host. Give this one another --name.")


def _host_id() -> str:
    """Names this user on this host. Cloned hosts can share a name, and containers share a boot id."""
    boot = _BOOT_ID.read_text() if os.access(_BOOT_ID, os.R_OK) else ""
    return digest_of(os.fsencode(f"{os.getuid()} {socket.gethostname()} {boot}"))[:10]


def _take(root: Path, name: str) -> Scratch | None:
    runs = own_folder(root / f"host-{_host_id()}") / f"{name}.runs"
    if (lock := _lock(runs, os.O_CREAT)) is None:
        return None
    if not os.fstat(lock).st_size:
        os.write(lock, secrets.token_hex(8).encode())
    _clear(list(runs.glob("*")))
    folder = runs / secrets.token_hex(3)
    folder.mkdir(parents=True)
    return Scratch(root, name, os.pread(lock, 16, 0).decode(), folder, lock)


def _remove_if_abandoned(runs: Path) -> bool:
    folders = list(runs.iterdir())
    last_use = max(path.lstat().st_mtime for path in (runs, *folders))
    if time.time() - last_use < ABANDONED_AFTER_SECONDS or runs.is_symlink() or (lock := _lock(runs)) is None:
        return False
    try:
        _clear(folders)
        # This fails if the worker has started again meanwhile, on another host.
        runs.rmdir()
        runs.with_suffix(".lock").unlink()
    finally:
        os.close(lock)
    return True


def _lock(runs: Path, flags: int = 0) -> int | None:
    """The descriptor that holds the lock of a worker's runs, or None if another process has it."""
    lock = os.open(runs.with_suffix(".lock"), os.O_RDWR | flags, 0o600)
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # Its last holder may have just removed the file.
        if os.fstat(lock).st_nlink:
            return lock
    os.close(lock)
    return None


def _clear(folders: Sequence[Path]) -> None:
    for folder in folders:
        kill_within(folder)
        remove_tree(folder)
