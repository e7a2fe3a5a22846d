"""Removes whatever a program has left. The guardian uses this, so it imports nothing of farm."""

import contextlib
import os
import stat

# Of a folder's path below the top one. The system refuses a whole path of 4,096 bytes.
MAX_PATH_LENGTH = 500


def remove_tree(folder: os.PathLike[str] | str) -> None:
    """Removes what it can, however deep or read-only the folders are. A link is removed, never followed."""
    top = os.fspath(folder)
    pending, emptied = [top], []
    while pending:
        path = pending.pop()
        with contextlib.suppress(OSError):
            if not _is_folder(path):
                os.unlink(path)
                continue
            if not os.access(path, os.R_OK | os.W_OK | os.X_OK):
                os.chmod(path, 0o700)
            if len(path) > len(top) + MAX_PATH_LENGTH:
                os.rename(path, path := f"{top}/{os.urandom(8).hex()}")
            pending += (f"{path}/{name}" for name in os.listdir(path))
            emptied.append(path)
    for path in reversed(emptied):
        with contextlib.suppress(OSError):
            os.rmdir(path)


def remove_path(path: os.PathLike[str] | str) -> None:
    """A folder, a file or a link, whichever is there. Fails if anything of it is left."""
    remove_tree(path)
    with contextlib.suppress(FileNotFoundError):
        (os.rmdir if _is_folder(path) else os.unlink)(path)


def _is_folder(path: os.PathLike[str] | str) -> bool:
    return stat.S_ISDIR(os.lstat(path).st_mode)
