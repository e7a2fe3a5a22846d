"""Checks a Redis. It reads INFO, since an ACL commonly denies CONFIG."""

import contextlib
import secrets
import time
from collections.abc import Iterator, Mapping
from typing import Any

import redis

from farm.action import digest_of
from farm.board.celery_app import check_for_events
from farm.board.messages import KEY_PREFIX, Needs, Shard, Ticket
from farm.doctor.findings import CheckResult, guarded, ok, problem, warning
from farm.errors import FarmError
from farm.services import Services
from farm.settings import Settings
from farm.store.redis import RedisBackend
from farm.store.store import Store
from farm.store_limit import limit_of
from farm.system.redis_client import RedisClient
from farm.system.redis_program import find_redis_program
from farm.system.text import size
from workers.presence import CHANNELS_FIX, NO_CHANNELS, Presence

POLL_SECONDS = 0.02
QUEUE_SECONDS = 60
# Redis's own overhead, the board, and what builds add before the next sweep.
HEADROOM = 1.5
NEARLY_FULL = 0.9

Info = Mapping[str, Any]


def check_embedded(settings: Settings, *, simulate: bool) -> Iterator[CheckResult]:
    """Starts the Redis and the worker of a build with no farm."""
    program = find_redis_program()
    yield ok(
        "redis.program", f"{program.path}, version {program.version}; a build with no farm starts its own"
    )
    yield from guarded("embedded", _start_embedded(Services(settings, simulate=simulate)))


def _start_embedded(services: Services) -> Iterator[CheckResult]:
    with contextlib.closing(services):
        board = services.board
        assert services.embedded
        while not board.workers():
            services.embedded.check()
            services.embedded.check_start()
            time.sleep(POLL_SECONDS)
    yield ok("embedded", "a private Redis and a worker have started")


def check_board(services: Services) -> Iterator[CheckResult]:
    """Tries what builds and workers ask of the farm's Redis, which an ACL or a proxy may refuse."""
    board, name = services.board, f"doctor-{secrets.token_hex(4)}"
    client, queue = board.client, KEY_PREFIX + name
    board.open(name, "nightly", fail_fast=False)
    try:
        # No worker has this name, so none takes it.
        ticket = Ticket(id=name, action=digest_of(b""), name=name, timeout=1, cache="off")
        needs = Needs(kind="job", tags=(f"worker:{name}",))
        board.post(name, [Shard(tickets=[ticket], needs=needs, rank=0, memory=0)])
        board.renew_build(name)
        board.halt(name)
        board.events(name, "0", 0)
    finally:
        board.close(name)
    client.once(lambda: client.redis.lpush(queue, ""))
    client.once(lambda: client.redis.expire(queue, QUEUE_SECONDS))
    client.once(lambda: client.redis.brpop(queue, 1))
    yield ok("redis.board", "runs the board's scripts, streams and queues")
    (presence := Presence(client)).subscribe()
    if not presence.channel:
        yield warning("redis.channels", NO_CHANNELS, CHANNELS_FIX)
    if services.settings.celery_events:
        check_for_events(client)
        yield ok("redis.events", "can carry Celery's events")


def check_redis(name: str, client: RedisClient, settings: Settings) -> Iterator[CheckResult]:
    client.once(client.redis.ping)
    yield ok(name, f"{client.address} answers")
    yield _password(f"{name}.password", client)
    try:
        info = client.once(client.redis.info)
    except FarmError:
        yield warning(
            f"{name}.info",
            "INFO is refused, so its set-up is unchecked, and tiling keys can fill it",
            "Add +info to the ACL.",
        )
        return
    holds_store = client.url == settings.store_place
    yield _version(f"{name}.version", info)
    yield _eviction(f"{name}.eviction", info)
    yield _memory(f"{name}.memory", info, _store_limit(client, settings) if holds_store else 0)
    yield _persistence(f"{name}.persistence", info)


def _store_limit(client: RedisClient, settings: Settings) -> int:
    with contextlib.suppress(FarmError):
        if limit := limit_of(Store(RedisBackend(client)), settings.wanted_limit, 0):
            return limit.size
    return settings.store_limit


def _password(check: str, client: RedisClient) -> CheckResult:
    pool = client.redis.connection_pool
    if "path" in pool.connection_kwargs:
        return ok(check, "a unix socket, guarded by its file's mode")
    stranger = pool.connection_class(**pool.connection_kwargs | {"username": None, "password": None})
    try:
        stranger.send_command("EXISTS", "farm:workers")
        stranger.read_response()
    except redis.RedisError:
        return ok(check, "refuses a client that has no password")
    finally:
        stranger.disconnect()
    return warning(
        check,
        "needs no password, and whoever can write to it can run code on the workers",
        "Give the farm an ACL user and turn the default user off, as `deploy/setup.sh redis` does.",
    )


def _version(check: str, info: Info) -> CheckResult:
    version = str(info.get("redis_version", "unknown"))
    if info.get("cluster_enabled"):
        return problem(check, f"{version}, as a cluster", "Use a single Redis: the farm's scripts span keys.")
    if info.get("role", "master") != "master":
        return problem(check, f"{version}, as a replica", "Name the primary in the URL.")
    return ok(check, version)


def _eviction(check: str, info: Info) -> CheckResult:
    policy = info.get("maxmemory_policy", "unknown")
    if policy == "noeviction":
        return ok(check, policy)
    # With no limit, the policy never comes into play.
    grade = problem if info.get("maxmemory") else warning
    text = f"{policy}, which drops the farm's keys when memory runs short"
    return grade(check, text, "Set `maxmemory-policy noeviction`.")


def _memory(check: str, info: Info, store_limit: int) -> CheckResult:
    used, limit = info.get("used_memory", 0), info.get("maxmemory", 0)
    room = limit or info.get("total_system_memory", 0)
    text = f"uses {size(used)} of {size(room)} ({'maxmemory' if limit else 'its host; no maxmemory'})"
    if room and used > room * NEARLY_FULL:
        grade = problem if used >= room else warning
        return grade(check, text, "Raise maxmemory, or run `farm cache limit SIZE` and `farm cache gc`.")
    if room and room < store_limit * HEADROOM:
        return warning(
            check,
            f"{text}, too little for a store_limit of {size(store_limit)}",
            f"Run `farm cache limit {int(room / HEADROOM) >> 20}MiB`, give Redis "
            f"{size(store_limit * HEADROOM)}, or set FARM_STORE to a shared folder.",
        )
    return ok(check, text)


def _persistence(check: str, info: Info) -> CheckResult:
    if "err" in (info.get("aof_last_write_status"), info.get("rdb_last_bgsave_status")):
        return problem(check, "its last write to disk failed", "Free its disk, and read its log.")
    if info.get("aof_enabled"):
        return ok(check, "the append-only file is on")
    text = "the append-only file is off, so a restart loses recent results and repeats their compiles"
    return warning(check, text, "Set `appendonly yes`.")
