"""Finds a place for farm's own folders. In a container, the usual ones can be read-only, noexec or absent."""

import contextlib
import errno
import os
import re
import socket
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from farm.errors import FarmError
from farm.system.files import own_folder
from farm.system.removal import remove_tree

ROOM_NEEDED = 1 << 20
# It is no shorter than the name of any socket of farm's.
_TRIAL_NAME = "trial.socket"
# The compiler puts paths, unquoted, into a makefile and a shell. A socket's path goes into a URL.
_PLAIN_PATH = re.compile(r"[A-Za-z0-9_./+-]+")
_further_places: list[Path] = []


def use_as_last_resort(home: Path) -> None:
    _further_places[:] = [home / "tmp"]


def new_folder(prefix: str, *, for_socket: bool = False, for_programs: bool = False) -> Path:
    """A private folder in the first place that will do. Its caller removes it."""

    def make(place: Path) -> Path:
        if place in _further_places:
            place.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=place))
        try:
            _try_out(folder, for_socket=for_socket, for_programs=for_programs)
        except OSError:
            remove_tree(folder)
            raise
        return folder

    return _first(make, [*_named_place(), "/tmp", "/var/tmp", "/dev/shm", *_further_places])


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    folder = new_folder("farm-")
    try:
        yield folder
    finally:
        remove_tree(folder)


def lasting_folder() -> Path:
    """This user's own folder, for what cannot lie in the user's home. It can hold programs."""

    def make(place: Path) -> Path:
        if cause := why_not_for_programs(place):
            raise OSError(errno.EINVAL, cause)
        check_writable(folder := own_folder(place / f"farm-{os.getuid()}"))
        return folder

    return _first(make, ["/var/tmp", *_named_place(), "/tmp", "/dev/shm"])


def why_not_for_programs(folder: Path) -> str:
    """Empty if it will do. It need not exist yet."""
    return _why_not_plain(folder) or ("it is mounted noexec" if is_noexec(folder) else "")


def _why_not_plain(folder: Path) -> str:
    return "" if _PLAIN_PATH.fullmatch(str(folder)) else "it has a space or a special character"


def is_noexec(folder: Path) -> bool:
    return bool(os.statvfs(_nearest_existing(folder)).f_flag & os.ST_NOEXEC)


def can_be_written(folder: Path) -> bool:
    """It need not exist yet."""
    return os.access(_nearest_existing(folder), os.W_OK | os.X_OK)


def check_writable(folder: Path) -> None:
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        file.write(b"farm")


def _nearest_existing(path: Path) -> Path:
    return next(filter(os.path.exists, (path, *path.absolute().parents)))


def _named_place() -> list[str]:
    return [os.path.abspath(named)] if (named := os.environ.get("TMPDIR")) else []


def _first(make: Callable[[Path], Path], places: Iterable[Path | str]) -> Path:
    causes = []
    for place in dict.fromkeys(map(Path, places)):
        try:
            return make(place)
        except OSError as error:
            causes.append(f"{place}: {error.strerror or error}")
    raise FarmError(
        f"No temporary folder can be used ({'; '.join(causes)}). "
        "Set TMPDIR to a writable folder with a short, plain path."
    )


def _try_out(folder: Path, *, for_socket: bool, for_programs: bool) -> None:
    check_writable(folder)
    if (disk := os.statvfs(folder)).f_blocks and disk.f_bavail * disk.f_frsize < ROOM_NEEDED:
        raise OSError(errno.ENOSPC, "it is full")
    if for_programs and (cause := why_not_for_programs(folder)):
        raise OSError(errno.EINVAL, cause)
    if for_socket:
        if cause := _why_not_plain(folder):
            raise OSError(errno.EINVAL, cause)
        # The path may be too long, or the file system may have no sockets.
        with socket.socket(socket.AF_UNIX) as trial:
            trial.bind(str(folder / _TRIAL_NAME))
        (folder / _TRIAL_NAME).unlink()
