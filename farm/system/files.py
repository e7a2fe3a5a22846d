"""Reading, stamping, writing and locking files. A crash leaves no write half done."""

import contextlib
import errno
import fcntl
import hashlib
import io
import os
import secrets
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

# File times can be this coarse.
SETTLED_SECONDS = 3
SECOND = 10**9
# Copying or unpacking a folder gives each file a new ctime, in any order.
COPYING_TAKES = 600 * SECOND
# For what cannot lie in a home whose path has special characters.
PLAIN_FOLDER = Path(f"/var/tmp/farm-{os.getuid()}")

BLOCK_BYTES = 1 << 20
POLL_SECONDS = 0.1
# Names the tree whose `prepare` command is running. A farm within that command neither waits for the
# tree's lock nor runs the command again.
LOCKED_TREE = "FARM_LOCKED_TREE"
# Names the trees that a nightly holds, a line each. A farm within its commands does not wait for them.
HELD_TREES = "FARM_HELD_TREES"


class FileStamp(NamedTuple):
    """No program can change a file and keep all of these. The times are in nanoseconds."""

    inode: int
    size: int
    mtime: int
    ctime: int


# None for a path that leads nowhere.
Stamp = FileStamp | None


def stamp(path: Path | str) -> Stamp:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return FileStamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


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


def write_atomically(
    path: Path | str, data: bytes | Iterable[bytes], *, staging: Path | str | None = None
) -> None:
    """`staging`, on the same file system, keeps even the temporary file out of the path's folder."""
    folder = os.path.dirname(path)
    temporary = os.path.join(staging or folder, f".{secrets.token_hex(8)}.tmp")
    try:
        if not os.path.isdir(folder or "."):
            os.makedirs(folder, exist_ok=True)
        with open(temporary, "wb") as file:
            file.writelines([data] if isinstance(data, bytes) else data)
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise


def short_temporary_folder(prefix: str) -> Path:
    """A private folder for a socket, whose path is limited to fewer bytes than TMPDIR alone can have."""
    temporary = tempfile.gettempdir()
    is_plain = len(temporary) < 60 and temporary.replace("/", "").isalnum()
    return Path(tempfile.mkdtemp(prefix=prefix, dir=temporary if is_plain else "/tmp"))


def own_folder(folder: Path) -> Path:
    """Makes a folder for programs and their inputs, which another user must not have made first."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.stat().st_uid not in (0, os.getuid()):
        raise PermissionError(errno.EPERM, "It is another user's", str(folder))
    return folder


def lock_file(path: Path, holder: str, waiting_for: Callable[[str], None]) -> int:
    """Returns the descriptor that holds the lock. `waiting_for` is told of each other holder met."""
    told = ""
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            other = os.read(lock, 1000).decode(errors="replace")
            os.close(lock)
            if other and other != told:
                told = other
                waiting_for(other)
            time.sleep(POLL_SECONDS)
            continue
        # The lock works without that, as it must on a full disk.
        with contextlib.suppress(OSError):
            os.ftruncate(lock, os.write(lock, holder.encode()))
        return lock


def is_held_for_this_process(path: Path) -> bool:
    return any(map(path.resolve().is_relative_to, os.environ.get(HELD_TREES, "").splitlines()))


@contextlib.contextmanager
def tree_lock(
    root: Path, say: Callable[[str], None], *, alone: bool
) -> Iterator[Callable[[Callable[[str], None]], bool]]:
    """Several builds may read a tree at once, but none while it is prepared or a nightly holds it.

    The folder itself is locked, since a prepare command may delete any file under build/.
    With what this yields, a reader takes the tree for itself. That returns whether others came first.
    """
    folder = os.open(root, os.O_RDONLY)

    def take(say: Callable[[str], None], kind: int = fcntl.LOCK_EX) -> bool:
        # Some network file systems cannot lock a folder.
        with contextlib.suppress(OSError):
            try:
                if os.environ.get(LOCKED_TREE) != str(root) and not is_held_for_this_process(root):
                    fcntl.flock(folder, kind | fcntl.LOCK_NB)
            except BlockingIOError:
                say(f"Waiting for another farm command, which is using {root}.")
                fcntl.flock(folder, kind)
                return True
        return False

    try:
        take(say, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield take
    finally:
        os.close(folder)
