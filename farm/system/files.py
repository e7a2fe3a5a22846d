"""Reading, stamping and writing files. A crash leaves no write half done."""

import contextlib
import errno
import hashlib
import io
import os
import random
import time
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

# File times can be this coarse.
SETTLED_SECONDS = 3
SECOND = 10**9
# Copying or unpacking a folder gives each file a new ctime, in any order.
COPYING_TAKES = 600 * SECOND

BLOCK_BYTES = 1 << 20


class FileStamp(NamedTuple):
    """No program can change a file and keep all of these. The times are in nanoseconds."""

    inode: int
    size: int
    mtime: int
    ctime: int

    @classmethod
    def of(cls, status: os.stat_result) -> "FileStamp":
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


# None for a path that leads nowhere.
Stamp = FileStamp | None


def stamp(path: Path | str, *, follow: bool = True) -> Stamp:
    try:
        status = os.stat(path, follow_symlinks=follow)
    except OSError:
        return None
    return FileStamp.of(status)


def has_stamp(path: str, known: Stamp) -> bool:
    """As `stamp(path) == known`, but quicker, for checking many thousand files."""
    try:
        status = os.stat(path)
    except OSError:
        return known is None
    return (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns) == known


def modified_at(path: Path | str) -> int:
    return mark.mtime if (mark := stamp(path)) else 0


def digest_of_file(path: Path | str) -> str:
    digest = hashlib.sha256()
    descriptor = os.open(path, os.O_RDONLY)
    try:
        # Most files are small, and a large buffer would cost more than reading them.
        size = min(max(os.fstat(descriptor).st_size, 4096), BLOCK_BYTES)
        while block := os.read(descriptor, size):
            digest.update(block)
    finally:
        os.close(descriptor)
    return digest.hexdigest()


def is_settled(mark: Stamp) -> bool:
    """Whether the file is old enough that a further change would give it another stamp."""
    return mark is None or mark.ctime / 1e9 < time.time() - SETTLED_SECONDS


def is_newer(source: Stamp, product: Stamp) -> bool:
    """Only its ctime shows a source that came with an old time."""
    if not (source and product):
        return False
    was_copied = product.ctime > product.mtime + SECOND // 10
    return source.mtime > product.mtime or source.ctime > product.ctime + (COPYING_TAKES if was_copied else 0)


def as_text(name: str) -> str:
    """A path or message that JSON can hold: bytes that are not UTF-8 become escapes."""
    return name if name.isascii() else name.encode(errors="backslashreplace").decode()


def is_utf8(path: str) -> bool:
    """Whether the name's bytes on this host are UTF-8, and so the same on every other."""
    try:
        return path.isascii() or os.fsencode(path) == path.encode()
    except UnicodeEncodeError:
        return False


def is_same_file(one: Path | str, other: Path | str) -> bool:
    """Whether both paths lead to one file or folder, through links or mounts."""
    with contextlib.suppress(OSError):
        return os.path.samefile(one, other)
    return False


def same_files(paths: Mapping[str, Path | str]) -> dict[str, str]:
    """Of the names whose paths lead to one file, maps each to the first."""
    first: dict[tuple[int, int], str] = {}
    links = {}
    for name in sorted(paths):
        status = os.stat(paths[name])
        if first.setdefault((status.st_dev, status.st_ino), name) != name:
            links[name] = first[status.st_dev, status.st_ino]
    return links


def read_file(path: Path | str) -> bytes:
    """With half the system calls of `open`. A build reads thousands, and each call may switch threads."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        # A byte more than it has, so that one call also shows the end.
        size = os.fstat(descriptor).st_size
        data = os.read(descriptor, size + 1)
        return data if len(data) == size else data + io.FileIO(descriptor, closefd=False).readall()
    finally:
        os.close(descriptor)


def write_atomically(path: Path | str, data: bytes | Iterable[bytes]) -> None:
    """With few system calls, as `read_file`."""
    folder = os.path.dirname(path)
    temporary = os.path.join(folder, f".{random.getrandbits(64):016x}.tmp")
    create = partial(os.open, temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        descriptor = create()
    except FileNotFoundError:
        os.makedirs(folder, exist_ok=True)
        descriptor = create()
    try:
        try:
            for piece in [data] if isinstance(data, bytes) else data:
                while piece:
                    piece = piece[os.write(descriptor, piece) :]
        finally:
            os.close(descriptor)
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise


def own_folder(folder: Path) -> Path:
    """Makes a folder for programs and their inputs, which another user must not have made first."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.stat().st_uid not in (0, os.getuid()):
        raise PermissionError(errno.EPERM, "It is another user's", str(folder))
    return folder
