"""Finds what a folder really holds. It follows no link."""

import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from farm.system.files import FileStamp, digest_of_file, is_settled


def walk(folder: Path, tops: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """Each path that exists at or below the `tops`, and whether it is a folder. "" is the folder itself."""
    pending = []
    for top in tops:
        path = f"{folder}/{top}"
        if os.path.isdir(path) and not os.path.islink(path):
            pending.append(top)
        elif os.path.lexists(path):
            yield top, False
    while pending:
        inner = pending.pop()
        try:
            items = list(os.scandir(f"{folder}/{inner}"))
        except FileNotFoundError:
            continue
        except OSError:
            # It may hold anything, so it must not pass for an empty folder.
            yield inner, False
            continue
        yield inner, True
        for item in items:
            path = f"{inner}/{item.name}" if inner else item.name
            if item.is_dir(follow_symlinks=False):
                pending.append(path)
            else:
                yield path, False


def files_in(folder: Path, *tops: str) -> list[str]:
    """All but the folders, so links too."""
    return [path for path, is_folder in walk(folder, tops) if not is_folder]


class Digests:
    """Reads a file again only if it may have changed."""

    def __init__(self, folder: Path) -> None:
        self._folder = str(folder)
        # Each file's stamp and digest. As one string they take half the memory.
        self._known: dict[str, str] = {}

    def of(self, path: str) -> str | None:
        """None if nothing is there. For what is not a plain file, it gives words that equal no digest."""
        full = f"{self._folder}/{path}"
        try:
            status = os.lstat(full)
            if not stat.S_ISREG(status.st_mode):
                return f"a link to {os.readlink(full)!a}" if stat.S_ISLNK(status.st_mode) else "not a file"
            stamp = FileStamp.of(status)
            known_stamp, _, digest = self._known.get(path, "").partition(" ")
            if known_stamp == (stamp_text := ",".join(map(str, stamp))):
                return digest
            is_old, digest = is_settled(stamp), digest_of_file(full)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError:
            return "unreadable"
        if is_old:
            self._known[path] = f"{stamp_text} {digest}"
        return digest

    def of_each(self, paths: Iterable[str]) -> dict[str, str]:
        return {path: digest for path in paths if (digest := self.of(path))}


def differences(wanted: Mapping[str, str], found: Mapping[str, str]) -> Iterator[str]:
    """A sentence for each path that is not as it should be."""
    for path in sorted(wanted.keys() | found.keys()):
        if wanted.get(path) != found.get(path):
            how = (
                "is missing"
                if path not in found
                else "differs"
                if path in wanted
                else "does not belong there"
            )
            yield f"{path} {how}."
