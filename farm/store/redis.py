"""A store's bytes in Redis.

farm:store:v1:<namespace>          sorted set: key -> last use
farm:store:v1:<namespace>:<key>    hash: size, and the value in chunks 0, 1, ...

A value of several chunks is written under a key of its own, which expires unless it is finished.
"""

import contextlib
import itertools
import secrets
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from farm.errors import FarmError
from farm.store.backend import (
    CHUNK_BYTES,
    FORMAT,
    UNFINISHED,
    UNFINISHED_SECONDS,
    Namespace,
    Room,
    StoredEntry,
)
from farm.system.redis_client import LARGE_COMMAND_BYTES, RedisClient
from farm.system.threads import briefly

BATCH = 500
# Of a read of more keys, the sizes are asked first.
CHUNKS_PER_READ = 2
# More would not fill a link better, and heartbeats would wait behind them all.
LARGE_WRITES_AT_ONCE = 2
# Redis rounds each chunk up to a size of its allocator.
OVERHEAD = 1.25
# These are written even when Redis is full, so that a build can still be cancelled and say how it ended.
_ESSENTIAL: tuple[Namespace, ...] = ("marks", "builds", "journals", "evictions", "stats")

_PRELUDE = """
local namespace, time, found = KEYS[1], redis.call('TIME'), {}
local now = time[1] .. '.' .. string.format('%06d', time[2])
"""
# Redis checks its memory only before a script's first write, and never refuses a removal.
_EVEN_IF_FULL = "redis.call('ZREM', namespace, '')"
_NOW = "return now"
# Both are 0 if Redis has no maxmemory, or the ACL forbids asking. `doctor` warns of that.
_MEMORY = """
local may_ask = not redis.acl_check_cmd or redis.acl_check_cmd('INFO', 'memory')
local memory = may_ask and redis.pcall('INFO', 'memory')
local most = type(memory) == 'string' and tonumber(memory:match('\\nmaxmemory:(%d+)')) or 0
local used = most > 0 and tonumber(memory:match('used_memory:(%d+)')) or 0
"""
_ROOM = _MEMORY + "return { used, most }"
# Tiling keys are only a cache, so they give way before Redis is full, the least recently used first.
# One that was just written may be on its way to its kernel's worker, and stays a little longer.
_KEYS_GIVE_WAY = f"""{_MEMORY}
local keys = 'farm:store:{FORMAT}:keys'
local OLD_KEYS_GO_AT, ALL_KEYS_GO_AT, YOUNG_SECONDS, ENTRY_BYTES = 0.8, 0.9, 30, 200
while used > OLD_KEYS_GO_AT * most do
  local key, last_use = unpack(redis.call('ZRANGE', keys, 0, 0, 'WITHSCORES'))
  if not key or (used < ALL_KEYS_GO_AT * most and now - last_use < YOUNG_SECONDS) then break end
  used = used - ENTRY_BYTES - tonumber(redis.call('HGET', keys .. ':' .. key, 'size') or 0)
  redis.call('DEL', keys .. ':' .. key)
  redis.call('ZREM', keys, key)
end
"""
_WRITE = (
    _KEYS_GIVE_WAY
    + """
for i = 1, #ARGV, 2 do
  redis.call('HSET', namespace .. ':' .. ARGV[i], 'size', #ARGV[i + 1], '0', ARGV[i + 1])
  redis.call('ZADD', namespace, now, ARGV[i])
end
"""
)
_WRITE_CHUNK = (
    _KEYS_GIVE_WAY
    + """
local draft, number = namespace .. ':' .. ARGV[1], tonumber(ARGV[2])
if redis.call('HLEN', draft) < number then return 0 end
redis.call('HSET', draft, number, ARGV[3], 'size', ARGV[4])
redis.call('EXPIRE', draft, ARGV[5])
redis.call('ZADD', namespace, now, ARGV[1])
return 1
"""
)
_COMMIT = """
local draft = namespace .. ':' .. ARGV[3]
if redis.call('HLEN', draft) ~= tonumber(ARGV[2]) + 1 then return 0 end
redis.call('ZADD', namespace, now, ARGV[1])
redis.call('PERSIST', draft)
redis.call('RENAME', draft, namespace .. ':' .. ARGV[1])
return 1
"""
_TOUCH = """
for i, key in ipairs(ARGV) do
  found[i] = redis.call('EXISTS', namespace .. ':' .. key)
  if found[i] == 1 then redis.call('ZADD', namespace, now, key) end
end
return found
"""
_REMOVE = """
for i = 2, #ARGV do
  if ARGV[1] == '' or tonumber(redis.call('ZSCORE', namespace, ARGV[i]) or 0) < tonumber(ARGV[1]) then
    redis.call('UNLINK', namespace .. ':' .. ARGV[i])
    redis.call('ZREM', namespace, ARGV[i])
  end
end
"""


class RedisBackend:
    def __init__(self, client: RedisClient) -> None:
        self.address = client.address
        self._client = client
        bodies = (_NOW, _ROOM, _WRITE, _WRITE_CHUNK, _COMMIT, _TOUCH, _REMOVE)
        self._scripts = {
            (body, is_essential): client.redis.register_script(_PRELUDE + start + body)
            for body in bodies
            for is_essential, start in ((False, ""), (True, _EVEN_IF_FULL))
        }
        self._large_writes = threading.Semaphore(LARGE_WRITES_AT_ONCE)

    def check_exists(self) -> None:
        if not self._client.call(partial(self._client.redis.exists, _name("blobs"))):
            raise FarmError(f"There is no store in Redis at {self.address}. Check the URL and its database.")

    def now(self) -> float:
        return float(self._run(_NOW, "blobs", []))

    def read(self, namespace: Namespace, keys: Sequence[str]) -> Iterator[bytes | None]:
        if len(keys) <= CHUNKS_PER_READ:
            yield from self._field(namespace, keys, "0")
            return
        for batch in _batches(keys):
            sizes = [min(int(size or 0), CHUNK_BYTES) for size in self._field(namespace, batch, "size")]
            for part in _split_by_size(list(zip(batch, sizes, strict=True)), CHUNKS_PER_READ * CHUNK_BYTES):
                yield from self._field(namespace, part, "0")

    def read_and_touch(self, namespace: Namespace, keys: Sequence[str]) -> Iterator[bytes | None]:
        found = self.touch(namespace, keys)
        chunks = self.read(namespace, list(itertools.compress(keys, found)))
        return (next(chunks) if is_there else None for is_there in found)

    def read_rest(self, namespace: Namespace, key: str) -> Iterator[bytes]:
        for number in itertools.count(1):
            (chunk,) = self._field(namespace, [key], str(number))
            if chunk is None:
                return
            yield chunk

    def write(self, namespace: Namespace, values: Mapping[str, bytes]) -> None:
        for keys in _split_by_size([(key, len(data)) for key, data in values.items()], CHUNK_BYTES):
            for batch in _batches(keys):
                self._run(_WRITE, namespace, [part for key in batch for part in (key, values[key])])

    def write_chunks(self, namespace: Namespace, key: str, chunks: Iterable[bytes]) -> bool:
        draft, count, size = secrets.token_hex(8) + UNFINISHED, 0, 0
        try:
            for chunk in chunks:
                size += len(chunk)
                if not self._run(_WRITE_CHUNK, namespace, [draft, count, chunk, size, UNFINISHED_SECONDS]):
                    return False
                count += 1
            return bool(self._run(_COMMIT, namespace, [key, count, draft]))
        finally:
            # Above all when Redis is full, the draft must not keep it so.
            briefly(partial(self.remove, namespace, [draft]))

    def has(self, namespace: Namespace, keys: Sequence[str]) -> list[bool]:
        return [size is not None for size in self._field(namespace, keys, "size")]

    def touch(self, namespace: Namespace, keys: Sequence[str]) -> list[bool]:
        return [bool(found) for batch in _batches(keys) for found in self._run(_TOUCH, namespace, batch)]

    def entries(self, namespace: Namespace) -> list[StoredEntry]:
        listing = self._client.call(
            lambda: dict(self._client.redis.zscan_iter(_name(namespace), count=BATCH))
        )
        keys = [key.decode() for key in listing]
        sizes = self._field(namespace, keys, "size")
        return [
            StoredEntry(key, int(size or 0), used)
            for key, used, size in zip(keys, listing.values(), sizes, strict=True)
            if size is not None or key.endswith(UNFINISHED)
        ]

    def remove(
        self, namespace: Namespace, keys: Sequence[str], unless_used_since: float | None = None
    ) -> None:
        for batch in _batches(keys):
            self._run(_REMOVE, namespace, [unless_used_since or "", *batch])

    def room(self) -> Room | None:
        used, most = map(int, self._run(_ROOM, "blobs", []))
        return Room(round((most - used) / OVERHEAD), round(most / OVERHEAD)) if most else None

    def _field(self, namespace: Namespace, keys: Sequence[str], field: str) -> list[bytes | None]:
        def fetch(batch: Sequence[str]) -> Any:
            pipeline = self._client.redis.pipeline(transaction=False)
            for key in batch:
                pipeline.hget(f"{_name(namespace)}:{key}", field)
            return pipeline.execute()

        return [row for batch in _batches(keys) for row in self._client.call(partial(fetch, batch))]

    def _run(self, body: str, namespace: Namespace, args: Sequence[Any]) -> Any:
        script = self._scripts[body, namespace in _ESSENTIAL]
        is_large = sum(len(arg) for arg in args if isinstance(arg, bytes)) > LARGE_COMMAND_BYTES

        def send() -> Any:
            if body is _WRITE_CHUNK:
                # Also while Redis is full, or the wait would look like a loss.
                self._client.redis.expire(f"{_name(namespace)}:{args[0]}", UNFINISHED_SECONDS)
            with self._large_writes if is_large else contextlib.nullcontext():
                return script([_name(namespace)], args)

        return self._client.call(send)


def _name(namespace: Namespace) -> str:
    return f"farm:store:{FORMAT}:{namespace}"


def _batches(keys: Sequence[str]) -> Iterator[Sequence[str]]:
    return (keys[start : start + BATCH] for start in range(0, len(keys), BATCH))


def _split_by_size(sizes: Iterable[tuple[str, int]], limit: int) -> Iterator[list[str]]:
    keys: list[str] = []
    total = 0
    for key, size in sizes:
        if keys and total + size > limit:
            yield keys
            keys, total = [], 0
        keys.append(key)
        total += size
    if keys:
        yield keys
