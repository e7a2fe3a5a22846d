"""The sums over all builds of a farm. They lie in its Redis, so they outlast sweeps and the web server."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from farm.system.redis_client import RedisClient

KEY = "farm:totals"


def add_totals(client: "RedisClient", amounts: Mapping[str, float]) -> None:
    """Not repeated, since a call whose answer was lost would count twice."""
    pipeline = client.redis.pipeline(transaction=False)
    for name, amount in amounts.items():
        pipeline.hincrbyfloat(KEY, name, amount)
    client.once(pipeline.execute)


def read_totals(client: "RedisClient") -> dict[str, float]:
    found: dict[bytes, Any] = client.call(partial(client.redis.hgetall, KEY))
    return {name.decode(): float(amount) for name, amount in found.items()}
