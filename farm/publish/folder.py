"""The one way in which farm writes a folder for its users.

It replaces or deletes only what the folder's manifest lists, or what the caller knows as upstream's output.
Before a build may succeed, `problems` compares the folder with all that the build has put there.
"""

import contextlib
import os
import posixpath
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from farm.action import File, digest_of
from farm.errors import FarmError, InputError, explaining, first_few
from farm.publish import old_formats
from farm.publish.contents import Digests, differences, files_in, walk
from farm.publish.locks import Say, folder_lock, take_all
from farm.publish.manifest import MANIFEST, Entry, entry_path, names_in, read_entry
from farm.publish.staging import STAGING, Staging, clear_staging, staging_in
from farm.store.store import Store
from farm.system.content import write_content
from farm.system.files import write_atomically
from farm.system.text import listed
from farm.system.threads import uninterrupted

# A blob of the store, or the bytes themselves.
Contents = Mapping[str, File | bytes]
# Whether a file may be replaced whatever it holds, by its path in the folder.
IsReplaceable = Callable[[str], bool]


def _nothing(_: str) -> bool:
    return False


class Folder:
    """An output folder, with its manifest and its lock."""

    def __init__(self, path: Path, *, with_modes: bool = False) -> None:
        """With `with_modes`, a file's executable bit is written and compared too."""
        self.path, self._with_modes = path, with_modes
        self.digests = Digests(path)
        # What this build has made, by owner.
        self.made: dict[str, Entry] = {}
        self._misdated: set[float] = set()

    def entry(self, owner: str) -> Entry | None:
        """Reads an owner's entry. The folder must be locked, which has migrated any old records."""
        return read_entry(self.path, owner)

    def entries(self, group: str) -> dict[str, Entry]:
        """Reads the entries of the owners `<group>/<name>`, by name."""
        own = {name: read_entry(self.path, f"{group}/{name}") for name in names_in(self.path, group)}
        old = {
            owner.removeprefix(f"{group}/"): entry
            for owner, entry in old_formats.entries(self.path).items()
            if posixpath.dirname(owner) == group
        }
        return {name: entry for name, entry in (own | old).items() if entry}

    def note_future_entries(self, entries: Iterable[Entry]) -> None:
        """Notes the entries of a clock that is ahead, which would hold back every build until then."""
        self._misdated |= {entry.read_at for entry in entries if entry.read_at > time.time()}

    def is_later(self, entry: Entry | None, read_at: float) -> bool:
        """Whether the entry's build read its sources after `read_at`. Builds may arrive in any order."""
        return entry is not None and entry.read_at > read_at and entry.read_at not in self._misdated

    def is_there(self, entry: Entry) -> bool:
        """Whether the entry's top files and folders exist. They do not after a kill during a swap."""
        return all(os.path.lexists(self.path / path) for path in _top_paths(entry))

    @contextlib.contextmanager
    def try_lock(self, holder: str, say: Say) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with self.writing():
                if stack.enter_context(folder_lock(self.path, holder)):
                    clear_staging(self.path)
                    old_formats.migrate(self.path, say)
                    stack.callback(self._tidy)
            yield

    def lock(self, holder: str, say: Say) -> contextlib.ExitStack:
        return take_all([lambda: self.try_lock(holder, say)], say)

    def refuse_unknown(
        self, entry: Entry | None, paths: Iterable[str], is_replaceable: IsReplaceable = _nothing
    ) -> None:
        """Raises if a file would be lost by replacing these files or folders of the entry's owner."""
        paths, known = list(paths), entry.files if entry else {}
        parents = {
            str(parent)
            for path in set(map(posixpath.dirname, paths))
            for parent in Path(path, "x").parents[:-1]
        }
        if links := sorted(parent for parent in parents if os.path.islink(self.path / parent)):
            raise InputError(
                f"{self.path / links[0]} is a link, so the lock of {self.path} would not cover it. "
                "Remove the link, or choose another --output."
            )
        found = (path for path in files_in(self.path, *paths) if not is_replaceable(path))
        if unknown := sorted(path for path in found if self.digests.of(path) not in (None, known.get(path))):
            raise InputError(
                f"The build would replace {listed([str(self.path / path) for path in unknown], 3)}, which "
                "farm did not write. Move that away or delete it, or choose another --output."
            )

    def replace(
        self,
        owner: str,
        entry: Entry,
        contents: Contents,
        store: Store | None = None,
        *,
        is_replaceable: IsReplaceable = _nothing,
        outdates: Sequence[str] = (),
    ) -> bool:
        """Makes the owner's files equal `contents`, and returns False if they already did.

        Each of `entry.folders` is swapped whole. The other files may name what is in those, as do the
        files in `outdates`. So they go first, and the new ones come last.
        """
        entry, earlier = self.expect(owner, entry, contents), self.entry(owner) or Entry()
        with self.writing():
            if self._has_folders(entry, contents):
                coming = [path for path in _single_files(entry) if not self._has_file(path, entry, contents)]
            else:
                coming = _top_paths(entry)
            unwanted = [
                top for top in _top_paths(earlier) if top not in entry.files and top not in entry.folders
            ]
            if not (coming or self._own_files(earlier, unwanted, is_replaceable)):
                # A root notes the times of all its operators at once, in the entry of its index.
                unchanged = (
                    earlier.model_copy(update={"read_at": entry.read_at}) if entry.operator else earlier
                )
                if entry != unchanged:
                    self.note(owner, entry)
                return False
            listing = f"{MANIFEST}/{owner}.json"
            going = [*outdates, *reversed(unwanted), *reversed(coming), listing]
            with staging_in(self.path) as staging:
                self._stage(staging, entry, contents, coming, store)
                write_atomically(staging.new / listing, entry.encode())
                # Only now, since staging can take minutes in which a user may save a file.
                replaced = self._own_files(earlier, [*unwanted, *coming], is_replaceable, entry.files)
                self.refuse_unknown(None, coming, set(replaced).__contains__)
                with uninterrupted():
                    staging.swap(going, [*outdates, *replaced], [listing, *coming])
        return True

    def remove(
        self, owner: str, *, is_replaceable: IsReplaceable = _nothing, outdates: Sequence[str] = ()
    ) -> None:
        """Deletes the owner's files and entry. Any other file stays where it is."""
        if self.entry(owner):
            self.replace(owner, Entry(), {}, is_replaceable=is_replaceable, outdates=outdates)
            with self.writing():
                entry_path(self.path, owner).unlink(missing_ok=True)
        self.made.pop(owner, None)

    def note(self, owner: str, entry: Entry) -> None:
        """Writes the entry of files that are in their places already."""
        with self.writing():
            write_atomically(entry_path(self.path, owner), entry.encode())

    def expect(self, owner: str, entry: Entry, contents: Contents) -> Entry:
        """Notes what the owner must have when the build ends."""
        files = {
            path: one.digest if isinstance(one, File) else digest_of(one) for path, one in contents.items()
        }
        self.made[owner] = entry.model_copy(update={"files": files})
        return self.made[owner]

    def problems(self, owner: str, allowed: Callable[[str], bool] = _nothing) -> list[str]:
        """How the folder now differs from what this build has made for the owner, but for `allowed` extras.

        A lock can be deleted with its folder, or mean nothing to another host. So no build relies on it.
        """
        made = self.made[owner]
        found = (
            path for path in files_in(self.path, *_top_paths(made)) if path in made.files or not allowed(path)
        )
        problems = list(differences(made.files, self.digests.of_each(found)))
        listing = self.entry(owner) or Entry()
        if problems and self.is_later(listing, made.read_at):
            return [f"A build that started later has written {_top_paths(made)[0]}, and its files stay."]
        return problems or ([f"The manifest's entry {owner} differs."] if listing.files != made.files else [])

    def raise_if_changed(
        self, problems: Sequence[str], verdict: str = "does not hold what this build made"
    ) -> None:
        if problems:
            fix = "Stop whatever else writes there, move away what does not belong, and run again."
            raise FolderChanged("\n".join([f"{self.path} {verdict}. {fix}", *first_few(problems)]))

    def writing(self) -> contextlib.AbstractContextManager[None]:
        fix = "Check its disk space and permissions, and run again: what was compiled is in the cache."
        return explaining(f"Cannot write to {self.path}", fix)

    def _own_files(
        self, earlier: Entry, tops: Iterable[str], is_replaceable: IsReplaceable, new: Mapping[str, str] = {}
    ) -> list[str]:
        """Those at or below the `tops` that may be deleted."""
        return [
            path
            for path in files_in(self.path, *tops)
            if is_replaceable(path) or self.digests.of(path) in (earlier.files.get(path), new.get(path))
        ]

    def _has_folders(self, entry: Entry, contents: Contents) -> bool:
        singles = set(_single_files(entry))
        inside = [path for path in entry.files if path not in singles]
        found = {path for path, _ in walk(self.path, _whole(entry))}
        return found == {*inside, *_all_folders(entry, inside)} and all(
            self._has_file(path, entry, contents) for path in inside
        )

    def _has_file(self, path: str, entry: Entry, contents: Contents) -> bool:
        if path not in contents or self.digests.of(path) != entry.files[path]:
            return False
        file = contents[path]
        if not self._with_modes or isinstance(file, bytes):
            return True
        return bool(os.stat(self.path / path).st_mode & 0o100) == file.executable

    def _stage(
        self, staging: Staging, entry: Entry, contents: Contents, coming: Collection[str], store: Store | None
    ) -> None:
        singles = set(_single_files(entry))
        paths = list(coming if singles.issuperset(coming) else contents)
        for folder in sorted({*map(posixpath.dirname, paths), *_all_folders(entry, set(paths) - singles)}):
            (staging.new / folder).mkdir(parents=True, exist_ok=True)
        stored = [file.digest for path in paths if isinstance(file := contents[path], File)]
        blobs = iter(store.blobs(stored) if store and stored else ())
        for path in paths:
            content = contents[path]
            write_content(staged := staging.new / path, next(blobs) if isinstance(content, File) else content)
            if self._with_modes and isinstance(content, File) and content.executable:
                mode = staged.stat().st_mode
                staged.chmod(mode | (mode & 0o444) >> 2)

    def _tidy(self) -> None:
        with contextlib.suppress(OSError):
            (self.path / STAGING).rmdir()


class FolderChanged(FarmError):
    """A folder does not hold what a build has put there."""


def _whole(entry: Entry) -> list[str]:
    """The entry's folders that are in no other of them."""
    return [folder for folder in entry.folders if posixpath.dirname(folder) not in entry.folders]


def _single_files(entry: Entry) -> list[str]:
    """The entry's files that are in none of its folders."""
    prefixes = tuple(f"{folder}/" for folder in entry.folders)
    return [path for path in entry.files if not path.startswith(prefixes)]


def _top_paths(entry: Entry) -> list[str]:
    return [*_whole(entry), *_single_files(entry)]


def _all_folders(entry: Entry, files: Iterable[str]) -> set[str]:
    """The entry's folders, and those between them and these files of theirs."""
    folders = set(entry.folders)
    for path in files:
        while (path := posixpath.dirname(path)) not in folders:
            folders.add(path)
    return folders
