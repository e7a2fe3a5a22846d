"""A store's bytes in an S3 bucket, under the same names as in a folder.

It keeps to the requests that every service knows: the first version of listing, and deleting one by one.
"""

import contextlib
import itertools
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from email.utils import mktime_tz, parsedate_tz
from functools import partial
from typing import Any, TypeVar

from pydantic import ValidationError

from farm.action import digest_of
from farm.errors import FarmError
from farm.store.backend import (
    CHUNK_BYTES,
    FORMAT,
    KEY,
    RENEW_AFTER_SECONDS,
    UNFINISHED,
    BucketLabel,
    Dated,
    Namespace,
    StoredEntry,
)
from farm.store.multipart import MultipartUpload, unfinished_uploads
from farm.system.logging import log
from farm.system.s3_client import Refused, S3Client
from farm.system.threads import briefly, in_parallel

T = TypeVar("T")
Answer = dict[str, Any]

REQUESTS_AT_ONCE = 16
CHUNKS_PER_READ = 4
FEW_KEYS = 200
# A worker runs for months, in which the bucket may be emptied.
LABEL_SECONDS = 3600
NOT_FOUND, PAST_THE_END = 404, 416


class BucketBackend:
    def __init__(self, client: S3Client, *, may_be_empty: bool = False) -> None:
        self.address, self.url = client.address, client.url
        self._client, self._call, self._may_be_empty = client, client.call, may_be_empty
        self._root = f"{client.prefix}/{FORMAT}/".lstrip("/")
        self._label_name = f"{self._root}farm-store"
        # Who may not list the whole bucket is refused what is absent. The label shows if that is the cause.
        self._may_read = False
        # As it was last read or written. None if there is none.
        self.label: BucketLabel | None = None
        self._label_is_due = 0.0
        self._keeping_label = threading.RLock()
        self._label_failure: tuple[float, FarmError] | None = None
        self._seconds_ahead = 0.0
        self._can_renew = True

    def check_exists(self) -> None:
        try:
            self._read_label()
        except Refused as refusal:
            if refusal.code != "AccessDenied" or self._may_be_empty:
                raise
            raise FarmError(
                f"There is no store in {self.address}, or no right to read it. "
                "Check the prefix and the credentials."
            ) from None
        if not (self.label or self._may_be_empty):
            raise FarmError(f"There is no store in {self.address}. Check the prefix.")

    def label_for_writing(self) -> BucketLabel:
        self._keep_label()
        assert self.label
        return self.label

    def set_loose_entries(self, *, has_some: bool) -> None:
        if (label := self.label_for_writing()).has_loose_entries != has_some:
            self._write_label(BucketLabel(id=label.id, has_loose_entries=has_some))

    @property
    def answered_at(self) -> float | None:
        return self._client.answered_at

    def renew_id(self) -> None:
        """For when packs were removed. Local tiers then no longer take theirs for saved."""
        self._write_label(self.label_for_writing().model_copy(update={"id": secrets.token_hex(8)}))

    def clock(self) -> float:
        """The bucket's time, as far as the label's answer told it. It costs no request."""
        return time.time() + self._seconds_ahead

    def now(self) -> float:
        return _date_of(self._first_object())

    def read(self, namespace: Namespace, keys: Sequence[str]) -> Iterator[bytes | None]:
        return self._each(partial(self._first_chunk, renew=False), namespace, keys)

    def read_and_touch(self, namespace: Namespace, keys: Sequence[str]) -> Iterator[bytes | None]:
        return self._each(partial(self._first_chunk, renew=True), namespace, keys)

    def read_dated(self, namespace: Namespace, key: str) -> Dated | None:
        answer = self._range(self._name(namespace, key), 0, CHUNK_BYTES)
        return Dated(answer["Body"], _written_at(answer) if answer["Body"] else 0) if answer else None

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
            self._keep_label()
        list(in_parallel(lambda key: self._put(namespace, key, values[key]), values, REQUESTS_AT_ONCE))

    def write_chunks(self, namespace: Namespace, key: str, chunks: Iterable[bytes]) -> bool:
        self._keep_label()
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

        if keys:
            # A refusal of a HEAD request has no code, and the label's tells the cause.
            self._keep_label()
        return list(self._each(touch_one, namespace, keys))

    def renew(self, namespace: Namespace, key: str) -> bool:
        """Makes an object new in one request, and says whether it exists."""
        self._keep_label()
        return self._copy_onto_itself(self._name(namespace, key))

    def room(self) -> None:
        """S3 has no request that tells it."""

    def entries(self, namespace: Namespace) -> list[StoredEntry]:
        # A service may tell only whole seconds, and no entry may seem older than it is.
        found = [
            StoredEntry(key, item["Size"], item["LastModified"].timestamp() + 1)
            for item in self._objects(f"{self._root}{namespace}/")
            if (key := self._key(namespace, item["Key"]))
        ]
        return found + [StoredEntry(key, *upload.progress()) for key, upload in self._unfinished(namespace)]

    def keys_if_few(self, namespace: Namespace) -> set[str] | None:
        """None if they need more than one short request, or may not be listed."""
        with contextlib.suppress(Refused):
            page = self._call("list_objects", Prefix=f"{self._root}{namespace}/", MaxKeys=FEW_KEYS)
            if not page.get("IsTruncated"):
                return {item["Key"].rpartition("/")[2] for item in page.get("Contents", [])}
        return None

    def remove(
        self, namespace: Namespace, keys: Sequence[str], unless_used_since: float | None = None
    ) -> None:
        """S3 cannot make that condition, so a build may have to make an entry again."""
        finished = [key for key in keys if not key.endswith(UNFINISHED)]
        list(self._each(partial(self._if_present, "delete_object", may_be_hidden=False), namespace, finished))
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

    def _if_present(
        self, operation: str, name: str, *, may_be_hidden: bool = True, **more: str
    ) -> Answer | None:
        try:
            return self._call(operation, Key=name, **more)
        except Refused as refusal:
            is_hidden = refusal.code == "AccessDenied" and may_be_hidden and self._may_read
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
        if self._can_renew and _date_of(answer) - _written_at(answer) > RENEW_AFTER_SECONDS:
            try:
                self._copy_onto_itself(name)
            except Refused as refusal:
                self._can_renew = False
                log.warning("bucket_cannot_renew", cause=str(refusal), effect="objects in use will age")

    def _copy_onto_itself(self, name: str) -> bool:
        source = {"Bucket": self._client.bucket, "Key": name}
        try:
            self._call("copy_object", Key=name, CopySource=source, MetadataDirective="REPLACE")
        except Refused as refusal:
            if refusal.status != NOT_FOUND:
                raise
            return False
        return True

    def _put(self, namespace: Namespace, key: str, data: bytes) -> None:
        self._call("put_object", Key=self._name(namespace, key), Body=data)

    def _read_label(self) -> None:
        read, answer = partial(self._if_present, "get_object", self._label_name, may_be_hidden=False), None
        with contextlib.suppress(Refused):
            answer = read()
        has_objects = bool(answer or self._first_object().get("Contents"))
        # Its first writer may just have begun.
        answer, self._may_read = answer or (read() if has_objects else None), True
        if not answer:
            # It may be a folder that another program has uploaded. farm puts no loose history in a bucket.
            is_loose = has_objects and bool(self._first_object("history/").get("Contents"))
            self.label = (
                BucketLabel(id=secrets.token_hex(8), has_loose_entries=is_loose) if has_objects else None
            )
            self._label_is_due = 0
            return
        try:
            self.label = BucketLabel.model_validate_json(answer["Body"])
        except ValidationError:
            # Release 0.2 writes a sentence here whenever it writes anything.
            self.label = BucketLabel(id="", has_loose_entries=True)
        self._seconds_ahead = _date_of(answer) - time.time()
        self._label_is_due = min(_written_at(answer) + RENEW_AFTER_SECONDS, self.clock() + LABEL_SECONDS)

    def _keep_label(self) -> None:
        """A writer makes the label, and keeps it from aging."""
        began = time.monotonic()
        with self._keeping_label:
            if self._label_failure and self._label_failure[0] > began:
                # Or each thread would wait out the same outage in its turn.
                raise self._label_failure[1]
            try:
                if self.clock() >= self._label_is_due:
                    self._read_label()
                if self.clock() >= self._label_is_due:
                    self._write_label(
                        self.label or BucketLabel(id=secrets.token_hex(8), has_loose_entries=False)
                    )
            except FarmError as error:
                self._label_failure = time.monotonic(), error
                raise

    def _write_label(self, label: BucketLabel) -> None:
        answer = self._call("put_object", Key=self._label_name, Body=label.model_dump_json().encode())
        self.label, self._seconds_ahead = label, _date_of(answer) - time.time()
        self._label_is_due = self.clock() + LABEL_SECONDS

    def _first_object(self, within: str = "") -> Answer:
        return self._call("list_objects", Prefix=self._root + within, MaxKeys=1)

    def _objects(self, prefix: str) -> Iterator[Answer]:
        after: dict[str, str] = {}
        while True:
            page = self._call("list_objects", Prefix=prefix, **after)
            yield from (items := page.get("Contents", []))
            if not page.get("IsTruncated"):
                return
            if after == (after := {"Marker": items[-1]["Key"] if items else page.get("NextMarker", "")}):
                raise FarmError(f"{self.address} gives the same page of a listing again. Check the service.")


def _written_at(answer: Answer) -> float:
    return float(answer["LastModified"].timestamp())


def _date_of(answer: Answer) -> float:
    """A proxy may leave the date out."""
    parsed = parsedate_tz(answer["ResponseMetadata"]["HTTPHeaders"].get("date"))
    return mktime_tz(parsed) if parsed else time.time()
