"""The folder on this host that stands before a bucket, and fetches the files that it lacks from there."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from farm.action import digest_of
from farm.store.backend import Backend, Namespace
from farm.store.packs import read_pack, small_files_in
from farm.store.store import Store
from farm.system.content import Content
from farm.system.logging import log
from farm.system.retrying import tolerating

if TYPE_CHECKING:
    from farm.store.bucket import BucketBackend

TIERS = "buckets"


def tier_folder(home: Path, bucket_url: str) -> Path:
    """Each prefix of each service has its own, so that nothing passes from one to another."""
    service = [
        os.environ.get(name, "") for name in ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_PROFILE")
    ]
    return home / TIERS / digest_of(repr([bucket_url.rstrip("/"), *service]).encode())[:16]


def _log(text: str) -> None:
    log.info("tier_failed", cause=text)


class FetchingTier(Store):
    """For a farm's submitter, and for looking at builds that have run elsewhere."""

    def __init__(self, backend: Backend, bucket: "BucketBackend") -> None:
        super().__init__(backend)
        self._backend, self._bucket = bucket, Store(bucket)

    def contents(
        self, namespace: Namespace, keys: Sequence[str], *, as_use: bool = False
    ) -> Iterator[Content | None]:
        if namespace != "blobs":
            return super().contents(namespace, keys, as_use=as_use)
        lacking = set(keys)
        # If the tier is full or cannot be written, the bucket still has them.
        with tolerating("Files were not kept on this host", _log):
            if lacking := self.missing(keys):
                self._open()
                self.copy_from(self._bucket, "blobs", list(lacking))
            lacking = set()
        remote = self._bucket.contents("blobs", [key for key in keys if key in lacking])
        local = super().contents("blobs", [key for key in keys if key not in lacking])
        return (next(remote if key in lacking else local) for key in keys)

    def put(self, *contents: bytes) -> list[str]:
        return self._bucket.put(*contents)

    def fetch_from_pack(self, digests: Iterable[str], pack: str) -> None:
        """The pack's other files come too."""
        if pack and self.missing(digests):
            first = self._open().read_dated("packs", pack)
            if found := read_pack(self._bucket, "packs", pack, first, Path(self.backend.address)):
                self.save_each(
                    "blobs", small_files_in(found.members, [key for _, key in found.members], set())
                )

    def _open(self) -> "BucketBackend":
        """Without its label, one who may not list could not tell an absent file from a refusal."""
        if not self._backend.label:
            self._backend.check_exists()
        return self._backend
