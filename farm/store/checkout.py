"""Writes the store's blobs out as files, and tells when a file already holds one."""

from collections.abc import Mapping
from pathlib import Path

from farm.action import File, digest_of
from farm.store.store import Store
from farm.system.files import read_file

FETCH_BATCH = 64


def has_contents(path: Path | str, file: File) -> bool:
    try:
        return digest_of(read_file(path)) == file.digest
    except OSError:
        return False


def write_blobs(store: Store, files: Mapping[Path, File]) -> None:
    paths = list(files)
    for start in range(0, len(paths), FETCH_BATCH):
        batch = paths[start : start + FETCH_BATCH]
        for path, data in zip(batch, store.get_many([files[path].digest for path in batch]), strict=True):
            path.write_bytes(data)
