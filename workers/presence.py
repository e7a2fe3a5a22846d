"""A connection to Redis whose end tells the board at once that this worker has been killed."""

import secrets

import redis

from farm.system.redis_client import RedisClient

NO_CHANNELS = "channels are denied, so the work of a killed worker waits a whole lease"
CHANNELS_FIX = "Run `deploy/setup.sh redis` again, or add &* to the user's ACL."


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
        except redis.RedisError:
            pass  # The next heartbeat reports it, and asks again.
