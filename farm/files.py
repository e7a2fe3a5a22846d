"""Writing and removing files so that a crash leaves nothing half done."""

import contextlib
import os
import secrets
import shutil
import tempfile
from pathlib import Path


def write_atomically(path: Path | str, data: bytes, *, staging: Path | str | None = None) -> None:
    """`staging`, on the same file system, keeps even the temporary file out of the path's folder."""
    folder = os.path.dirname(path)
    temporary = os.path.join(staging or folder, f".{secrets.token_hex(8)}.tmp")
    try:
        if not os.path.isdir(folder or "."):
            os.makedirs(folder, exist_ok=True)
        with open(temporary, "wb") as file:
            file.write(data)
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


def remove_tree(folder: Path | str) -> None:
    """Removes what it can, including folders that a program made read-only."""
    try:
        shutil.rmtree(folder)
    except FileNotFoundError:
        pass
    except OSError:
        for parent, names, _ in os.walk(folder):
            for path in (os.path.join(parent, name) for name in names):
                if not os.path.islink(path):
                    with contextlib.suppress(OSError):
                        os.chmod(path, 0o700)
        shutil.rmtree(folder, ignore_errors=True)
