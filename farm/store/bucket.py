"""A store's bytes in an S3 bucket, under the same names as in a folder.

It keeps to the requests that every service knows: the first version of listing, and deleting one by one.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any, TypeVar

from farm.action import digest_of
from farm.errors import FarmError
from farm.store.backend import CHUNK_BYTES, FORMAT, KEY, UNFINISHED, Namespace, StoredEntry
from farm.store.multipart import MultipartUpload, unfinished_uploads
from farm.system.logging import log
from farm.system.s3_client import Refused, S3Client
from farm.system.threads import briefly, in_parallel

T = TypeVar("T")
Answer = dict[str, Any]

REQUESTS_AT_ONCE = 16
CHUNKS_PER_READ = 4
# An object has no time of last use. One that is used when it is older than this is copied onto itself.
RENEW_AFTER_SECONDS = 3 * 86400
NOT_FOUND, PAST_THE_END = 404, 416


class BucketBackend:
    def __init__(self, client: S3Client) -> None:
        self.address = client.address
        self._client, self._call = client, client.call
        self._root = f"{client.prefix}/{FORMAT}/".lstrip("/")
        # By reading this, one who may not list can tell a refusal from an entry that is absent.
        self._label = f"{self._root}farm-store"
        self._has_written_label = self._has_read_label = False
        self._can_renew = True

    def check_exists(self) -> None:
        try:
            self._has_read_label = bool(self._if_present("get_object", self._label))
        except Refused as refusal:
            if refusal.code != "AccessDenied":
                raise
            raise FarmError(
                f"There is no store in {self.address}, or no right to read it. "
                "Check the prefix and the credentials."
            ) from None
        if not (self._has_read_label or self._first_object().get("Contents")):
            raise FarmError(f"There is no store in {self.address}. Check the prefix.")

    def now(self) -> float:
        return _date_of(self._first_object())

    def read(self, namespace: Namespace, keys: Sequence[str]) -> Iterator[bytes | None]:
        return self._each(partial(self._first_chunk, renew=False), namespace, keys)

    def read_and_touch(self, namespace: Namespace, keys: Sequence[str]) -> Iterator[bytes | None]:
        return self._each(partial(self._first_chunk, renew=True), namespace, keys)

    def read_rest(self, namespace: Namespace, key: str) -> Iterator[bytes]:
        size = CHUNKS_PER_READ * CHUNK_BYTES
        for start in itertools.count(CHUNK_BYTES, size):
            if not (answer := self._range(self._name(namespace, key), start, size)):
                return
            yield answer["Body"]
            if len(answer["Body"]) < size:
                return

    def write(self, namespace: Namespace, values: Mapping[str, bytes]) -> None:
        if values:
            self._write_label()
        list(in_parallel(lambda key: self._put(namespace, key, values[key]), values, REQUESTS_AT_ONCE))

    def write_chunks(self, namespace: Namespace, key: str, chunks: Iterable[bytes]) -> bool:
        self._write_label()
        upload = MultipartUpload(self._client, self._name(namespace, key))
        try:
            return upload.send(iter(chunks))
        except BaseException:
            briefly(upload.abort)
            raise

    def has(self, namespace: Namespace, keys: Sequence[str]) -> list[bool]:
        return list(map(bool, self._each(partial(self._if_present, "head_object"), namespace, keys)))

    def touch(self, namespace: Namespace, keys: Sequence[str]) -> list[bool]:
        def touch_one(name: str) -> bool:
            if answer := self._if_present("head_object", name):
                self._renew_if_old(name, answer)
            return bool(answer)

        return list(self._each(touch_one, namespace, keys))

    def renew(self, namespace: Namespace, key: str) -> None:
        self._copy_onto_itself(self._name(namespace, key))

    def entries(self, namespace: Namespace) -> list[StoredEntry]:
        # A service may tell only whole seconds, and no entry may seem older than it is.
        found = [
            StoredEntry(key, item["Size"], item["LastModified"].timestamp() + 1)
            for item in self._objects(f"{self._root}{namespace}/")
            if (key := self._key(namespace, item["Key"]))
        ]
        return found + [StoredEntry(key, *upload.progress()) for key, upload in self._unfinished(namespace)]

    def remove(
        self, namespace: Namespace, keys: Sequence[str], unless_used_since: float | None = None
    ) -> None:
        """S3 cannot make that condition, so a build may have to make an entry again."""
        finished = [key for key in keys if not key.endswith(UNFINISHED)]
        list(self._each(partial(self._if_present, "delete_object"), namespace, finished))
        if unfinished := set(keys).difference(finished):
            for key, upload in self._unfinished(namespace):
                if key in unfinished:
                    upload.abort()

    def _unfinished(self, namespace: Namespace) -> Iterator[tuple[str, MultipartUpload]]:
        for upload in unfinished_uploads(self._client):
            if self._key(namespace, upload.name):
                yield digest_of(upload.id.encode()) + UNFINISHED, upload

    def _each(self, use: Callable[[str], T], namespace: Namespace, keys: Sequence[str]) -> Iterator[T]:
        return in_parallel(use, (self._name(namespace, key) for key in keys), REQUESTS_AT_ONCE)

    def _name(self, namespace: Namespace, key: str) -> str:
        if not KEY.fullmatch(key):
            raise ValueError(f"{key!r} is not a key of the store")
        return f"{self._root}{namespace}/{key[:2]}/{key}"

    def _key(self, namespace: Namespace, name: str) -> str | None:
        """None for an object that farm has not written."""
        key = name.rpartition("/")[2]
        return key if KEY.fullmatch(key) and self._name(namespace, key) == name else None

    def _if_present(self, operation: str, name: str, **more: str) -> Answer | None:
        try:
            return self._call(operation, Key=name, **more)
        except Refused as refusal:
            is_hidden = refusal.code == "AccessDenied" and self._has_read_label
            if is_hidden or (refusal.status == NOT_FOUND and refusal.code != "NoSuchBucket"):
                return None
            raise

    def _range(self, name: str, start: int, size: int) -> Answer | None:
        try:
            return self._if_present("get_object", name, Range=f"bytes={start}-{start + size - 1}")
        except Refused as refusal:
            if refusal.status != PAST_THE_END:
                raise
            return {"Body": b""}

    def _first_chunk(self, name: str, *, renew: bool) -> bytes | None:
        if (answer := self._range(name, 0, CHUNK_BYTES)) and answer["Body"] and renew:
            self._renew_if_old(name, answer)
        return bytes(answer["Body"]) if answer else None

    def _renew_if_old(self, name: str, answer: Answer) -> None:
        """That keeps it from a sweep, and from the bucket's own rule for old objects."""
        if self._can_renew and _date_of(answer) - answer["LastModified"].timestamp() > RENEW_AFTER_SECONDS:
            try:
                self._write_label()
                self._copy_onto_itself(name)
            except Refused as refusal:
                if refusal.status != NOT_FOUND and self._can_renew:
                    self._can_renew = False
                    log.warning("bucket_cannot_renew", cause=str(refusal), effect="objects in use will age")

    def _copy_onto_itself(self, name: str) -> None:
        source = {"Bucket": self._client.bucket, "Key": name}
        self._call("copy_object", Key=name, CopySource=source, MetadataDirective="REPLACE")

    def _put(self, namespace: Namespace, key: str, data: bytes) -> None:
        self._call("put_object", Key=self._name(namespace, key), Body=data)

    def _write_label(self) -> None:
        if not self._has_written_label:
            self._call("put_object", Key=self._label, Body=b"This is a store of farm.\n")
            self._has_written_label = True

    def _first_object(self) -> Answer:
        return self._call("list_objects", Prefix=self._root, MaxKeys=1)

    def _objects(self, prefix: str) -> Iterator[Answer]:
        after: dict[str, str] = {}
        while True:
            page = self._call("list_objects", Prefix=prefix, **after)
            yield from (items := page.get("Contents", []))
            if not page.get("IsTruncated"):
                return
            if after == (after := {"Marker": items[-1]["Key"] if items else page.get("NextMarker", "")}):
                raise FarmError(f"{self.address} gives the same page of a listing again. Check the service.")


def _date_of(answer: Answer) -> float:
    sent: datetime = parsedate_to_datetime(answer["ResponseMetadata"]["HTTPHeaders"]["date"])
    return sent.timestamp()
