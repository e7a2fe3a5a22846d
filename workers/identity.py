"""A worker's name, which no other live worker of its host or farm may have."""

import itertools
import re
import socket
import time

from farm.board.messages import WorkerInfo
from farm.errors import InputError
from farm.services import Services
from farm.system.logging import log
from farm.system.redis_client import RedisUnavailable
from workers.scratch import Scratch, scratch_root, take_scratch

COMPLAIN_EVERY_SECONDS = 60


def take_name(services: Services, *, embedded: bool) -> Scratch:
    """The given name, or else the host's, with a number if a live worker has that."""
    settings, root = services.settings, scratch_root(services.settings)
    if embedded:
        return take_scratch(root, "local", numbered=True)
    name = settings.worker_name or re.sub(r"[^A-Za-z0-9_-]", "-", socket.gethostname().partition(".")[0])
    # After a quick reboot, the board may still list this very worker until its lease ends.
    patience = settings.lease if settings.worker_name else 0
    for skip in itertools.count():
        scratch = take_scratch(root, name, numbered=not settings.worker_name, skip=skip)
        if _comes_free(services, scratch, patience):
            return scratch
        scratch.release()
        if settings.worker_name:
            break
    raise InputError(f"A worker named {name} is already on this farm. Give this one another --name.")


def _comes_free(services: Services, scratch: Scratch, seconds: float) -> bool:
    """Whether, within so many seconds, no other worker of the farm has the name."""
    deadline = time.monotonic() + seconds
    while True:
        is_late = time.monotonic() >= deadline
        if all(one.name != scratch.name or one.origin == scratch.origin for one in _roster(services)):
            return True
        if is_late:
            return False
        time.sleep(services.settings.tick)


def _roster(services: Services) -> list[WorkerInfo]:
    """The farm's workers. It waits for Redis for ever, since hosts start in any order."""
    next_complaint = 0.0
    while True:
        try:
            return services.board.workers()
        except RedisUnavailable as error:
            if time.monotonic() >= next_complaint:
                next_complaint = time.monotonic() + COMPLAIN_EVERY_SECONDS
                log.warning("waiting_for_redis", cause=str(error))
            time.sleep(services.settings.tick)
