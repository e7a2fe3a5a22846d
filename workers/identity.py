"""A worker's name, which no other live worker of its host or farm may have, and its scratch folder."""

import fcntl
import itertools
import os
import re
import secrets
import socket
import time
from dataclasses import dataclass
from pathlib import Path

from farm.board.messages import WorkerInfo
from farm.errors import FarmError, InputError
from farm.services import Services
from farm.settings import Settings
from farm.system.files import PLAIN_FOLDER, own_folder
from farm.system.guardian import kill_within
from farm.system.logging import log
from farm.system.redis_client import RedisUnavailable
from farm.system.removal import remove_tree

# The compiler puts paths, unquoted, into a makefile and a shell.
_PLAIN_PATH = re.compile(r"[A-Za-z0-9_./+-]+")
COMPLAIN_EVERY_SECONDS = 60


@dataclass(frozen=True)
class Scratch:
    name: str
    # The same at each start of this worker, and unlike any other worker's.
    origin: str
    # This run's own, so that the guardian of an earlier run cannot remove it.
    folder: Path
    lock: int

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
    return PLAIN_FOLDER


def take_scratch(root: Path, name: str, *, numbered: bool, skip: int = 0) -> Scratch:
    """Locks the name and clears what an earlier run left. If `numbered`, a busy name becomes name-2."""
    try:
        own_folder(root)
        for number in itertools.count(1 + skip):
            if scratch := _take(root, name if number == 1 else f"{name}-{number}"):
                return scratch
            if not numbered:
                break
    except OSError as error:
        raise FarmError(f"Cannot use {root} for scratch: {error.strerror}. Set FARM_SCRATCH.") from error
    raise InputError(f"A worker named {name} is already running on this host. Give this one another --name.")


def _take(root: Path, name: str) -> Scratch | None:
    lock = os.open(root / f"{name}.lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        return None
    if not os.fstat(lock).st_size:
        os.write(lock, secrets.token_hex(8).encode())
    runs = root / f"{name}.runs"
    for earlier in (runs, *runs.glob("*")):
        kill_within(earlier)
    remove_tree(runs)
    folder = runs / secrets.token_hex(3)
    folder.mkdir(parents=True)
    return Scratch(name, os.pread(lock, 16, 0).decode(), folder, lock)


def take_name(services: Services, *, embedded: bool) -> Scratch:
    """The given name, or else the host's, with a number if a live worker has that."""
    settings, root = services.settings, scratch_root(services.settings)
    if embedded:
        return take_scratch(root, "local", numbered=True)
    name = settings.worker_name or re.sub(r"[^A-Za-z0-9_-]", "-", socket.gethostname().partition(".")[0])
    origins = {worker.name: worker.origin for worker in _first_roster(services)}
    for skip in itertools.count():
        scratch = take_scratch(root, name, numbered=not settings.worker_name, skip=skip)
        if origins.get(scratch.name, scratch.origin) == scratch.origin:
            return scratch
        scratch.release()
        if settings.worker_name:
            break
    raise InputError(f"A worker named {name} is already on this farm. Give this one another --name.")


def _first_roster(services: Services) -> list[WorkerInfo]:
    """Waits for ever, since hosts start in any order."""
    next_complaint = 0.0
    while True:
        try:
            return services.board.workers()
        except RedisUnavailable as error:
            if time.monotonic() >= next_complaint:
                next_complaint = time.monotonic() + COMPLAIN_EVERY_SECONDS
                log.warning("waiting_for_redis", cause=str(error))
            time.sleep(services.settings.tick)
