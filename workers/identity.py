"""A worker's name, which no other live worker of its farm may have."""

import math
import re
import socket
import time

from farm.board.messages import PROTOCOL, STARTING, STOPPING, NameHolder, WorkerInfo
from farm.errors import InputError
from farm.services import Services
from farm.system.logging import log
from farm.system.redis_client import RedisUnavailable
from workers.presence import Presence
from workers.scratch import numbered

COMPLAIN_EVERY_SECONDS = 60
REJOIN_TICKS = 6


def take_name(services: Services, presence: Presence) -> str:
    """The given name, or else the host's, with a number if a live worker has that."""
    if given := services.settings.worker_name:
        if _takes(services, presence, given, waits_if_connected=True):
            return given
        raise InputError(f"A worker named {given} is already on this farm. Give this one another --name.")
    host = re.sub(r"[^A-Za-z0-9_-]", "-", socket.gethostname().partition(".")[0])
    return next(name for name in numbered(host) if _takes(services, presence, name, waits_if_connected=False))


def _takes(services: Services, presence: Presence, name: str, *, waits_if_connected: bool) -> bool:
    """Waits for a predecessor that is silent or stopping, and gives way to one that goes on working."""
    first = None
    while holder := _other_holder(services, presence, name):
        works = first and holder.expiry != first.expiry and holder.paused != STOPPING
        if works or (holder.is_connected and not waits_if_connected):
            return False
        if first is None:
            first = holder
            log.info("waiting_for_name", name=name)
        time.sleep(services.settings.tick / 2)
    return True


def _other_holder(services: Services, presence: Presence, name: str) -> NameHolder | None:
    """If there is none, this worker has the name now. It waits for Redis, as hosts start in any order."""
    settings, board = services.settings, services.board
    next_complaint, gives_up_at = 0.0, time.monotonic() + (settings.exit_when_idle or math.inf)
    while True:
        try:
            if next_complaint and not settings.worker_name:
                # Once Redis is back, the workers that have run all along get their names first.
                board.workers()
                time.sleep(REJOIN_TICKS * settings.tick)
            presence.subscribe()
            origin, channel = presence.origin, presence.channel
            info = WorkerInfo(name=name, origin=origin, channel=channel, protocol=PROTOCOL, paused=STARTING)
            return board.heartbeat(info, []).holder
        except RedisUnavailable as error:
            if time.monotonic() > gives_up_at:
                raise
            if time.monotonic() >= next_complaint:
                next_complaint = time.monotonic() + COMPLAIN_EVERY_SECONDS
                log.warning("waiting_for_redis", cause=str(error))
            time.sleep(settings.tick)
