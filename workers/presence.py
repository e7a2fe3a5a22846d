"""A connection to Redis whose end tells the board at once that this worker has been killed."""

import secrets

import redis

from farm.system.logging import log
from farm.system.redis_client import RedisClient


class Presence:
    """It subscribes to a channel on which nothing is sent. `lua/common.lua` counts the subscribers."""

    def __init__(self, client: RedisClient) -> None:
        self.origin = secrets.token_hex(8)
        # Empty once Redis has refused it.
        self.channel = f"farm:alive:{self.origin}"
        self._connection = client.redis.connection_pool.make_connection()

    def subscribe(self) -> None:
        if not self.channel:
            return
        try:
            self._connection.disconnect()
            self._connection.send_command("SUBSCRIBE", self.channel)
            self._connection.read_response()
        except redis.exceptions.NoPermissionError:
            self.channel = ""
            log.warning(
                "no_channels",
                effect="if this worker is killed, its work waits a whole lease",
                fix="run `deploy/setup.sh redis` again, or add &* to the user's ACL",
            )
        except redis.RedisError:
            pass  # The next heartbeat reports it, and asks again.
