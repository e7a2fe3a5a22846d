"""The store and the board that the settings name, each opened when first used."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from farm.cann.compiler.environment import compiler_environment
from farm.cann.compiler.toolkit import Toolkit, find_toolkit
from farm.errors import InputError
from farm.settings import REDIS_SCHEMES, Settings
from farm.simulator.install import simulated_environment
from farm.store.directory import DirectoryBackend
from farm.store.journals import Journals
from farm.store.store import Store
from farm.system.logging import redact_url

# A build that changes nothing needs none of these, and they take a while to import.
if TYPE_CHECKING:
    from farm.board.board import Board
    from farm.embedded import Embedded
    from farm.system.redis_client import RedisClient
NO_COMPILER = (
    "asc_opc is not on PATH. Source the CANN toolkit's set_env.sh, or name it with FARM_TOOLKIT_ENV. "
    "Without a toolkit, --simulate tries the farm with a simulated compiler."
)


class Services:
    def __init__(self, settings: Settings, socs: Sequence[str] = (), *, simulate: bool = False) -> None:
        """`socs` and `simulate` are for the embedded worker, should one be needed."""
        self.settings = settings
        self.socs = list(socs)
        self.simulate = simulate
        self.embedded: Embedded | None = None
        self._clients: dict[str, RedisClient] = {}

    @property
    def is_remote(self) -> bool:
        return self.settings.redis_url is not None

    @cached_property
    def store(self) -> Store:
        place = self.settings.store_place
        if place.startswith(REDIS_SCHEMES):
            from farm.store.redis import RedisBackend

            return Store(RedisBackend(self.client(place)))
        if "://" in place:
            raise InputError(
                f"The store {redact_url(place)} is neither a folder nor a Redis URL. Correct FARM_STORE."
            )
        return Store(DirectoryBackend(Path(place)))

    @cached_property
    def journals(self) -> Journals:
        return Journals(self.store)

    @cached_property
    def board(self) -> "Board":
        """With no farm configured, this starts the embedded Redis and worker."""
        if self.settings.redis_url:
            return self.board_at(self.settings.redis_url.get_secret_value())
        from farm.embedded import Embedded

        self.embedded = Embedded(self.settings, self.socs, simulate=self.simulate)
        board = self.board_at(self.embedded.url)
        # Nobody will bring a private Redis back.
        board.client.retry_seconds = 0
        return board

    def board_at(self, url: str) -> "Board":
        from farm.board.board import Board

        return Board(self.client(url), self.settings.lease)

    def client(self, url: str) -> "RedisClient":
        from farm.system.redis_client import RedisClient

        if url not in self._clients:
            self._clients[url] = RedisClient(url, self.settings.redis_grace)
        return self._clients[url]

    def stop_retrying(self) -> None:
        """From now on nothing waits for a Redis that is unreachable."""
        for client in list(self._clients.values()):
            client.retry_seconds = 0

    def close(self) -> None:
        if self.embedded:
            self.embedded.close()
            self.embedded = None
            self.__dict__.pop("board", None)


def local_toolkit(settings: Settings, *, simulate: bool) -> tuple[dict[str, str], Toolkit | None]:
    """The compiler's environment, and the toolkit that it leads to."""
    env = compiler_environment(settings.toolkit_env, settings.pass_env)
    if simulate:
        simulated = simulated_environment(settings.home)
        env = {**env, **simulated, "PATH": ":".join(filter(None, [simulated["PATH"], env.get("PATH")]))}
    return env, find_toolkit(env, settings.pass_env, settings.home / "toolkit-digests.json")
