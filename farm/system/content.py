"""A file's contents: bytes if they are small, and otherwise pieces, so that none is whole in memory."""

import errno
import hashlib
import io
import itertools
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from farm.system.files import BLOCK_BYTES, read_file

# A little under a chunk of the store, into which this fits even if compressing makes it larger.
SMALL_BYTES = 1_000_000


class LargeContent(NamedTuple):
    size: int
    # Each call starts from the beginning.
    pieces: Callable[[], Iterator[bytes]]


Content = bytes | LargeContent


def size_of(content: Content) -> int:
    return len(content) if isinstance(content, bytes) else content.size


def pieces_of(content: Content) -> Iterator[bytes]:
    return iter([content]) if isinstance(content, bytes) else content.pieces()


def whole(content: Content) -> bytes:
    return b"".join(pieces_of(content))


def digest_of_content(content: Content) -> str:
    digest = hashlib.sha256()
    for piece in pieces_of(content):
        digest.update(piece)
    return digest.hexdigest()


def write_content(path: Path | str, content: Content) -> None:
    with open(path, "wb") as file:
        file.writelines(pieces_of(content))


def as_file(pieces: Iterator[bytes]) -> BinaryIO:
    return io.BufferedReader(_PieceReader(pieces))


class _PieceReader(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._piece = filter(None, pieces), io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._piece.readinto(buffer):
            return count
        self._piece = io.BytesIO(next(self._pieces, b""))
        return self._piece.readinto(buffer)


def file_content(path: Path | str) -> Content:
    """A large file is read only when its pieces are, and has to stay as it is until then."""
    if (size := os.stat(path).st_size) <= SMALL_BYTES:
        return read_file(path)

    def pieces() -> Iterator[bytes]:
        with open(path, "rb", buffering=0) as file:
            yield from pieces_at(file.fileno(), 0, size)

    return LargeContent(size, pieces)


def pieces_at(descriptor: int, offset: int, size: int) -> Iterator[bytes]:
    end = offset + size
    while offset < end:
        if not (piece := os.pread(descriptor, min(BLOCK_BYTES, end - offset), offset)):
            raise OSError(errno.EIO, "It became shorter while it was read")
        offset += len(piece)
        yield piece


def private_copy(content: Content, folder: Path) -> Content:
    """It outlasts its source. A large one lies in a file that has no name, and goes with the last user."""
    if isinstance(content, bytes):
        return content
    file, size = tempfile.TemporaryFile(dir=folder), content.size  # noqa: SIM115

    def pieces() -> Iterator[bytes]:
        yield from pieces_at(file.fileno(), 0, size)

    file.writelines(content.pieces())
    file.flush()
    return LargeContent(size, pieces)


def with_first_line(line: bytes, content: Content) -> Content:
    if isinstance(content, bytes):
        return b"%b\n%b" % (line, content)
    return LargeContent(
        len(line) + 1 + content.size, lambda: itertools.chain([line, b"\n"], content.pieces())
    )


def split_first_line(content: Content) -> tuple[bytes, Content]:
    """The rest can be read only once."""
    pieces, start = pieces_of(content), b""
    for piece in pieces:
        start += piece
        if b"\n" in piece:
            break
    line, _, rest = start.partition(b"\n")
    if isinstance(content, bytes):
        return line, rest
    return line, LargeContent(content.size - len(line) - 1, lambda: itertools.chain([rest], pieces))
