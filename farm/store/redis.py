"""A store's bytes in Redis.

farm:store:v1:<namespace>          sorted set: key -> last use
farm:store:v1:<namespace>:<key>    hash: size, and the value in chunks 0, 1, ...
"""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from farm.store.backend import FORMAT, Namespace, StoredEntry
from farm.system.redis_client import RedisClient

# One large value stalls every other client while Redis copies it.
CHUNK_BYTES = 1 << 20
BATCH = 500
UNFINISHED_WRITE_SECONDS = 3600

_PRELUDE = """
local namespace, time, found = KEYS[1], redis.call('TIME'), {}
local now = time[1] .. '.' .. string.format('%06d', time[2])
"""
_NOW = "return now"
_WRITE = """
for i = 1, #ARGV, 2 do
  redis.call('HSET', namespace .. ':' .. ARGV[i], 'size', #ARGV[i + 1], '0', ARGV[i + 1])
  redis.call('ZADD', namespace, now, ARGV[i])
end
"""
_COMMIT = """
if redis.call('HLEN', KEYS[2]) ~= tonumber(ARGV[2]) + 1 then return 0 end
redis.call('ZADD', namespace, now, ARGV[1])
redis.call('PERSIST', KEYS[2])
redis.call('RENAME', KEYS[2], namespace .. ':' .. ARGV[1])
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
        bodies = (_NOW, _WRITE, _COMMIT, _TOUCH, _REMOVE)
        self._scripts = {body: client.redis.register_script(_PRELUDE + body) for body in bodies}

    def now(self) -> float:
        return float(self._run(_NOW, [], []))

    def read(self, namespace: Namespace, keys: Sequence[str]) -> list[bytes | None]:
        heads = self._fields(namespace, keys, "size", "0")
        return [
            None if size is None else self._rest(f"{_name(namespace)}:{key}", int(size), first or b"")
            for key, (size, first) in zip(keys, heads, strict=True)
        ]

    def write(self, namespace: Namespace, values: Mapping[str, bytes]) -> None:
        batch: list[str | bytes] = []
        size = 0
        for key, data in values.items():
            if len(data) > CHUNK_BYTES:
                while not self._write_chunks(namespace, key, data):
                    pass
                continue
            if size + len(data) > CHUNK_BYTES or len(batch) >= BATCH:
                self._run(_WRITE, [_name(namespace)], batch)
                batch, size = [], 0
            batch += [key, data]
            size += len(data)
        if batch:
            self._run(_WRITE, [_name(namespace)], batch)

    def touch(self, namespace: Namespace, keys: Sequence[str]) -> list[bool]:
        return [
            bool(found) for batch in _batches(keys) for found in self._run(_TOUCH, [_name(namespace)], batch)
        ]

    def entries(self, namespace: Namespace) -> list[StoredEntry]:
        listing = self._client.call(
            lambda: dict(self._client.redis.zscan_iter(_name(namespace), count=BATCH))
        )
        keys = [key.decode() for key in listing]
        return [
            StoredEntry(key, int(size), used)
            for key, used, (size,) in zip(
                keys, listing.values(), self._fields(namespace, keys, "size"), strict=True
            )
            if size is not None
        ]

    def remove(
        self, namespace: Namespace, keys: Sequence[str], unless_used_since: float | None = None
    ) -> None:
        for batch in _batches(keys):
            self._run(_REMOVE, [_name(namespace)], [unless_used_since or "", *batch])

    def _fields(self, namespace: Namespace, keys: Sequence[str], *fields: str) -> list[Any]:
        def fetch(batch: Sequence[str]) -> Any:
            pipeline = self._client.redis.pipeline(transaction=False)
            for key in batch:
                pipeline.hmget(f"{_name(namespace)}:{key}", fields)
            return pipeline.execute()

        return [row for batch in _batches(keys) for row in self._client.call(partial(fetch, batch))]

    def _rest(self, name: str, size: int, first: bytes) -> bytes | None:
        numbers = range(1, -(-size // CHUNK_BYTES))
        chunks = [self._client.call(partial(self._client.redis.hget, name, number)) for number in numbers]
        return None if None in chunks else b"".join([first, *chunks])

    def _write_chunks(self, namespace: Namespace, key: str, data: bytes) -> bool:
        """False if Redis lost some of the chunks on the way, as in a restart."""
        draft = f"{_name(namespace)}.draft:{secrets.token_hex(8)}"
        starts = range(0, len(data), CHUNK_BYTES)

        def send(number: int, start: int) -> None:
            pipeline = self._client.redis.pipeline(transaction=False)
            pipeline.hset(draft, mapping={"size": len(data), number: data[start : start + CHUNK_BYTES]})
            pipeline.expire(draft, UNFINISHED_WRITE_SECONDS).execute()

        try:
            for number, start in enumerate(starts):
                self._client.call(partial(send, number, start))
            return bool(self._run(_COMMIT, [_name(namespace), draft], [key, len(starts)]))
        finally:
            # Above all when Redis is full, the draft must not keep it so.
            self._client.call(partial(self._client.redis.unlink, draft))

    def _run(self, script: str, keys: list[str], args: Sequence[Any]) -> Any:
        return self._client.call(partial(self._scripts[script], keys, args))


def _name(namespace: Namespace) -> str:
    return f"farm:store:{FORMAT}:{namespace}"


def _batches(keys: Sequence[str]) -> Iterator[Sequence[str]]:
    return (keys[start : start + BATCH] for start in range(0, len(keys), BATCH))
