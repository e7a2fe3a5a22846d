"""The store and the board that the settings name, each opened when first used."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from farm.cann.compiler.environment import describe_withheld, withheld_variables
from farm.errors import FarmError
from farm.settings import Settings, kind_of
from farm.store.backend import Backend
from farm.store.bucket_writer import BucketWriter
from farm.store.caches import Caches
from farm.store.directory import DirectoryBackend
from farm.store.journals import BucketJournals, Journals
from farm.store.local_tier import FetchingTier, tier_folder
from farm.store.sources import Source
from farm.store.store import Store
from farm.store.timed import TimedBackend
from farm.system.logging import short_url
from farm.toolkits import toolkit_script

# A build that changes nothing needs none of these, and they take a while to import.
if TYPE_CHECKING:
    from farm.board.board import Board
    from farm.embedded import Embedded
    from farm.store.bucket import BucketBackend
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
        is_embedded: bool = False,
        only_reads: bool = False,
        why_no_farm: str = "",
    ) -> None:
        """`socs`, `simulate` and `toolkits` are for the embedded worker, whose own services `is_embedded`.

        `toolkits` names what it needs besides the build's own. A command that looks at builds `only_reads`.
        """
        self.is_remote = settings.redis_url is not None and not is_embedded
        self._only_reads = only_reads
        self.settings = settings
        self.socs = list(socs)
        self.simulate = simulate
        self._toolkits = set(toolkits)
        self.embedded: Embedded | None = None
        # Why `local_fallback` has set the farm aside, if it has.
        self.why_no_farm = why_no_farm
        self._clients: dict[str, RedisClient] = {}
        self._buckets: list[S3Client] = []

    @cached_property
    def store(self) -> Store:
        """Where this process reads and writes files. A bucket has a local tier for that."""
        if not self.bucket:
            return self.tier
        return (
            FetchingTier(self.tier.backend, self.bucket) if self.is_remote or self._only_reads else self.tier
        )

    @cached_property
    def tier(self) -> Store:
        """The nearest cache: the store itself, or the local tier of a bucket."""
        place = self.settings.store_place
        return Store(
            DirectoryBackend(tier_folder(self.settings.home, place))
            if self.bucket
            else self.backend_at(place)
        )

    @cached_property
    def configured_store(self) -> Store:
        """The one that the settings name."""
        return Store(self.bucket) if self.bucket else self.tier

    @property
    def carrier(self) -> Store:
        """It carries files between the submitter and the workers."""
        return self.configured_store if self.is_remote else self.tier

    @cached_property
    def bucket(self) -> "BucketBackend | None":
        """The store, if it is a bucket."""
        place = self.settings.store_place
        if kind_of(place) != "bucket":
            return None
        return self._bucket_at(place, only_reads=self._only_reads, may_be_empty=not self._only_reads)

    @cached_property
    def bucket_writer(self) -> BucketWriter | None:
        return BucketWriter(self.bucket, self.settings.home, self.caches.sources) if self.bucket else None

    @cached_property
    def records(self) -> Store:
        """It has the journals, pins and cancel marks. Unless the store is a bucket, it is the store."""
        return Store(self.backend_at(self.settings.records_place)) if self.bucket else self.tier

    @cached_property
    def caches(self) -> Caches:
        return Caches(self.tier, self.settings.home, [*self._own_source(), *self.sources])

    @cached_property
    def sources(self) -> list[Source]:
        """Those of `cache_from`."""
        return list(map(self._source, self.settings.cache_from_places))

    @cached_property
    def journals(self) -> Journals:
        if not (self.bucket and self._only_reads):
            return Journals(self.records, self.settings.owner)
        # A farm's Redis has the recent ones, and its web page must not wait for a bucket.
        ended = BucketJournals(self.bucket, self.settings.cache_from_timeout, is_listed=not self.is_remote)
        return Journals(self.records, self.settings.owner, ended)

    def backend_at(self, place: str, *, only_reads: bool = False) -> Backend:
        if (kind := kind_of(place)) == "redis":
            from farm.store.redis import RedisBackend

            return RedisBackend(self.client(place))
        if kind == "bucket":
            return self._bucket_at(place, only_reads=only_reads)
        return DirectoryBackend(Path(place), is_shared=self.is_remote)

    def _bucket_at(self, url: str, *, only_reads: bool, may_be_empty: bool = False) -> "BucketBackend":
        from farm.store.bucket import BucketBackend
        from farm.system.s3_client import S3Client

        self._buckets.append(client := S3Client(url, self.settings.bucket_grace, may_be_public=only_reads))
        return BucketBackend(client, may_be_empty=may_be_empty)

    def _own_source(self) -> list[Source]:
        if not (bucket := self.bucket):
            return []
        # A farm cannot build without its bucket, and so may as well wait for the hits.
        setting = "bucket_grace" if self.is_remote else "cache_from_timeout"
        timeout = max(getattr(self.settings, setting), self.settings.cache_from_timeout)
        timed = TimedBackend(bucket.address, lambda: bucket, timeout, setting)
        return [Source(timed, has_packs=True, is_own=True, has_workers=self.is_remote)]

    def _source(self, place: str) -> Source:
        def connect() -> Backend:
            return Services(self.settings.impatient()).backend_at(place, only_reads=True)

        address = place if kind_of(place) == "folder" else short_url(place)
        timed = TimedBackend(address, connect, self.settings.cache_from_timeout, "cache_from_timeout")
        return Source(timed, has_packs=kind_of(place) == "bucket")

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

    def is_about_the_farm(self, error: FarmError) -> bool:
        url = self.settings.board_url
        return bool(url and f" {short_url(url)} " in str(error))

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
