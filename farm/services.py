"""The store and the board that the settings name, each opened when first used."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from farm.cann.compiler.environment import describe_withheld, withheld_variables
from farm.errors import InputError
from farm.settings import Settings, kind_of
from farm.store.backend import Backend
from farm.store.caches import Caches, Source
from farm.store.directory import DirectoryBackend
from farm.store.journals import Journals
from farm.store.store import Store
from farm.store.timed import TimedBackend
from farm.system.logging import redact_url
from farm.toolkits import toolkit_script

# A build that changes nothing needs none of these, and they take a while to import.
if TYPE_CHECKING:
    from farm.board.board import Board
    from farm.embedded import Embedded
    from farm.system.redis_client import RedisClient
    from farm.system.s3_client import S3Client


class Services:
    def __init__(
        self,
        settings: Settings,
        socs: Sequence[str] = (),
        *,
        simulate: bool = False,
        toolkits: Iterable[str] = (),
    ) -> None:
        """The rest is for an embedded worker. `toolkits` names what it needs besides the build's own."""
        self.settings = settings
        self.socs = list(socs)
        self.simulate = simulate
        self._toolkits = set(toolkits)
        self.embedded: Embedded | None = None
        self._clients: dict[str, RedisClient] = {}
        self._buckets: list[S3Client] = []

    @property
    def is_remote(self) -> bool:
        return self.settings.redis_url is not None

    @cached_property
    def store(self) -> Store:
        return Store(self.backend_at(self.settings.store_place))

    @cached_property
    def records(self) -> Store:
        """It has the journals, pins and cancel marks. Unless the store is a bucket, it is the store."""
        place = self.settings.records_place
        return self.store if place == self.settings.store_place else Store(self.backend_at(place))

    @cached_property
    def caches(self) -> Caches:
        return Caches(self.store, self.sources)

    @cached_property
    def sources(self) -> list[Source]:
        return list(map(self._source, self.settings.cache_from_places))

    @cached_property
    def journals(self) -> Journals:
        return Journals(self.records)

    def backend_at(self, place: str, *, is_only_read: bool = False) -> Backend:
        if (kind := kind_of(place)) == "redis":
            from farm.store.redis import RedisBackend

            return RedisBackend(self.client(place))
        if kind == "bucket":
            from farm.store.bucket import BucketBackend
            from farm.system.s3_client import S3Client

            self._buckets.append(
                client := S3Client(place, self.settings.bucket_grace, may_be_public=is_only_read)
            )
            return BucketBackend(client)
        if kind == "unknown":
            raise InputError(
                f"{redact_url(place)} cannot be a store. Name a folder, a Redis URL or s3://BUCKET/PREFIX."
            )
        return DirectoryBackend(Path(place), is_shared=self.is_remote)

    def _source(self, place: str) -> Source:
        def connect() -> Backend:
            # Its own connection, which waits out no outage.
            impatient = Services(self.settings.model_copy(update={"redis_grace": 0, "bucket_grace": 0}))
            return impatient.backend_at(place, is_only_read=True)

        address = place if kind_of(place) == "folder" else redact_url(place).partition("?")[0]
        return Source(TimedBackend(address, connect, self.settings.cache_from_timeout))

    @cached_property
    def board(self) -> "Board":
        """With no farm configured, this starts the embedded Redis and worker."""
        if self.settings.redis_url:
            return self.board_at(self.settings.redis_url.get_secret_value())
        from farm.embedded import Embedded

        self.embedded = Embedded(self.settings, self.socs, self._toolkits, simulate=self.simulate)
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

    def advice_on_variables(self, worker: str, withheld: Sequence[str]) -> str:
        """For a compile that failed in a way that a missing variable could explain."""
        names, where = withheld or self._withheld_here, f"the worker {worker}" if withheld else "this shell"
        if not names:
            return ""
        cause, fix = describe_withheld(
            names, where if self.is_remote else "this shell", self.settings.pass_env
        )
        return f"{cause[0].upper()}{cause[1:]}. {fix}"

    @cached_property
    def _withheld_here(self) -> list[str]:
        return withheld_variables(toolkit_script(self.settings), self.settings.pass_env)

    def stop_retrying(self) -> None:
        """From now on nothing waits for a Redis or a bucket that is unreachable."""
        for client in list(self._clients.values()):
            client.retry_seconds = 0
        for bucket in self._buckets:
            bucket.retry_seconds = 0

    def close(self) -> None:
        if self.embedded:
            self.embedded.close()
            self.embedded = None
            self.__dict__.pop("board", None)
