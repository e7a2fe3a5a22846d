"""Uploads a large value to a bucket in parts, and finds the uploads that were never finished."""

import contextlib
import itertools
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from farm.store.backend import CHUNK_BYTES
from farm.system.s3_client import Refused, S3Client

# Every part but the last needs 5 MiB. The largest file then has under 1,000 parts, which is one page of them.
CHUNKS_PER_PART = 5
GONE = "NoSuchUpload"
_parts_in_memory = threading.Semaphore(2)


@dataclass
class MultipartUpload:
    client: S3Client
    name: str
    id: str = ""
    began: float = 0

    def send(self, chunks: Iterator[bytes]) -> bool:
        """False if something has removed the upload meanwhile."""
        try:
            parts: list[dict[str, Any]] = []
            while part := self._send_part(len(parts) + 1, chunks):
                parts.append(part)
            if parts:
                self._call("complete_multipart_upload", MultipartUpload={"Parts": parts})
        except Refused as refusal:
            if refusal.code != GONE:
                raise
            return False
        return True

    def progress(self) -> tuple[int, float]:
        """The bytes that have arrived, and when the last did."""
        parts = []
        with contextlib.suppress(Refused):
            parts = self._call("list_parts").get("Parts", [])
        times = [part["LastModified"].timestamp() for part in parts]
        return sum(part["Size"] for part in parts), max([self.began, *times])

    def abort(self) -> None:
        try:
            if self.id:
                self._call("abort_multipart_upload")
        except Refused as refusal:
            if refusal.code != GONE:
                raise

    def _send_part(self, number: int, chunks: Iterator[bytes]) -> dict[str, Any] | None:
        """None if nothing is left. A value of less than one part goes as a plain object."""
        with _parts_in_memory:
            data = b"".join(itertools.islice(chunks, CHUNKS_PER_PART))
            if number == 1 and len(data) < CHUNKS_PER_PART * CHUNK_BYTES:
                self.client.call("put_object", Key=self.name, Body=data)
                return None
            if not data:
                return None
            self.id = self.id or self.client.call("create_multipart_upload", Key=self.name)["UploadId"]
            return {
                "PartNumber": number,
                "ETag": self._call("upload_part", PartNumber=number, Body=data)["ETag"],
            }

    def _call(self, operation: str, **parameters: Any) -> dict[str, Any]:
        return self.client.call(operation, Key=self.name, UploadId=self.id, **parameters)


def unfinished_uploads(client: S3Client) -> list[MultipartUpload]:
    """The first thousand, which is plenty for one sweep. Without the right to list them, it finds none."""
    try:
        # Given a prefix, MinIO would list none.
        uploads = client.call("list_multipart_uploads").get("Uploads", [])
    except Refused:
        return []
    return [
        MultipartUpload(
            client, one["Key"], one["UploadId"], one["Initiated"].timestamp() if "Initiated" in one else 0
        )
        for one in uploads
    ]
