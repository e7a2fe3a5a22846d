"""A worker's scratch folder, `<root>/host-<id>/<name>.runs/<run>`, and the removal of those that are left.

The lock `<name>.lock` beside it says whether the worker lives, but only on its own host: NFS may keep each
host's locks apart. So a worker also keeps its folder's time fresh, and other hosts go by that.
"""

import contextlib
import fcntl
import itertools
import os
import secrets
import socket
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from farm.action import digest_of
from farm.errors import FarmError, InputError
from farm.settings import Settings
from farm.system.files import own_folder
from farm.system.guardian import kill_within
from farm.system.removal import remove_tree
from farm.system.temporary import lasting_folder, why_not_for_programs

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
# Far more than the clocks of two hosts differ.
ABANDONED_AFTER_SECONDS = 24 * 3600


@dataclass(frozen=True)
class Scratch:
    root: Path
    # The worker's, with a number if a process of this host still has that, as a frozen predecessor does.
    name: str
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
    if not (cause := why_not_for_programs(root)):
        return root
    if not settings.scratch:
        return lasting_folder().resolve()
    raise InputError(
        f"The compiler cannot use the scratch folder {root}, since {cause}. Set FARM_SCRATCH to another."
    )


def host_folders(settings: Settings) -> list[Path]:
    """This host's folder in the scratch folder, which may not exist yet, and those of other hosts."""
    root = scratch_root(settings)
    return [root / f"host-{_host_id()}", *root.glob("host-*")]


def take_scratch(root: Path, name: str) -> Scratch:
    """Locks the name, or else name-2 and so on, and clears what an earlier run has left."""
    try:
        own_folder(root)
        scratch = next(filter(None, (_take(root, one) for one in numbered(name))))
        scratch.renew()
    except OSError as error:
        raise FarmError(f"Cannot use {root} for scratch: {error.strerror}. Set FARM_SCRATCH.") from error
    return scratch


def numbered(name: str) -> Iterator[str]:
    return itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))


def _host_id() -> str:
    """Names this user on this host. Cloned hosts can share a name, and containers share a boot id."""
    boot = _BOOT_ID.read_text() if os.access(_BOOT_ID, os.R_OK) else ""
    return digest_of(os.fsencode(f"{os.getuid()} {socket.gethostname()} {boot}"))[:10]


def _take(root: Path, name: str) -> Scratch | None:
    runs = own_folder(root / f"host-{_host_id()}") / f"{name}.runs"
    if (lock := _lock(runs, os.O_CREAT)) is None:
        return None
    _clear(list(runs.glob("*")))
    folder = runs / secrets.token_hex(3)
    folder.mkdir(parents=True)
    return Scratch(root, name, folder, lock)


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
