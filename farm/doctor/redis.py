"""Checks a Redis. It reads INFO, since an ACL commonly denies CONFIG."""

import contextlib
import subprocess
from collections.abc import Iterator, Mapping
from typing import Any

import redis

from farm.doctor.findings import CheckResult, ok, problem, warning
from farm.embedded import redis_program
from farm.errors import FarmError
from farm.settings import Settings
from farm.store.redis import RedisBackend
from farm.store.store import Store
from farm.store_limit import limit_of
from farm.system.redis_client import RedisClient
from farm.system.text import size

OLDEST_MAJOR = 6
# Redis's own overhead, the board, and what builds add before the next sweep.
HEADROOM = 1.5
NEARLY_FULL = 0.9
NEWER = f"Install Redis {OLDEST_MAJOR}.0 or later."

Info = Mapping[str, Any]


def check_embedded() -> Iterator[CheckResult]:
    program = redis_program()
    if program is None:
        yield problem(
            "redis.program",
            "redis-server is not on PATH, and a build without FARM_REDIS_URL starts its own",
            "Run `sudo apt-get install redis-server` or `sudo dnf install redis`.",
        )
        return
    answer = subprocess.run([program, "--version"], capture_output=True, text=True, errors="replace")
    version = answer.stdout.partition(" v=")[2].partition(" ")[0]
    text = f"{program}, version {version or 'unknown'}; with no FARM_REDIS_URL, each build starts its own"
    yield ok("redis.program", text) if _is_recent(version) else problem("redis.program", text, NEWER)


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


def _is_recent(version: str) -> bool:
    major = version.partition(".")[0]
    return major.isdigit() and int(major) >= OLDEST_MAJOR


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
    if not _is_recent(version):
        return problem(check, version, NEWER)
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
