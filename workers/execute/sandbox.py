"""The folder in which one action runs: exactly its inputs going in, and its outputs coming out."""

import contextlib
import errno
import itertools
import os
import time
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path

from farm.action import SANDBOX, TOOLKIT, Action, File, Inputs, digest_of
from farm.board.messages import Fault
from farm.cann.compiler.environment import SEARCH_PATHS
from farm.store.snapshot import MAX_BLOB_BYTES
from farm.system.content import Content, digest_of_content, file_content
from farm.system.files import digest_of_file, is_utf8, stamp
from farm.system.globs import Finder
from farm.system.process import Launch
from farm.system.removal import remove_path
from farm.system.view import Access, Mount
from workers.execute.input_cache import InputCache
from workers.execute.installation import Installation
from workers.execute.run_folders import Copy, RunFolder

LATEST_FILE_TIME = 1_000_000_000
MAX_OUTPUT_FILES = 100_000
MAX_OUTPUT_DEPTH = 900
# Where an isolated compile sees its inputs, and its HOME and TMPDIR. The first gets into objects, so a
# change would give kernels other bytes.
FIXED_SANDBOX, FIXED_PRIVATE = "/farm-sandbox", "/farm-private"
PRIVATE_FOLDERS = {"HOME": "home", "TMPDIR": "tmp"}


class Failed(Exception):
    """An action has ended without a result."""

    def __init__(self, fault: Fault, message: str) -> None:
        super().__init__(message)
        self.fault = fault


def arrange(root: Path, folders: Set[str] = frozenset(), kept_files: Set[str] = frozenset()) -> None:
    """Leaves `root` holding just these folders and their parents, with no other file in any."""
    wanted = set()
    for folder in folders:
        while folder and folder not in wanted:
            wanted.add(folder)
            folder = os.path.dirname(folder)
    if root.is_symlink() or not root.is_dir():
        remove_path(root)
        root.mkdir(parents=True)
    _clear(f"{root}/", "", wanted, kept_files)
    for folder in sorted(wanted):
        os.mkdir(f"{root}/{folder}")


def _clear(root: str, prefix: str, wanted: set[str], kept_files: Set[str]) -> None:
    """Takes the folders that it finds out of `wanted`, and removes all else."""
    # The last program may have locked it.
    os.chmod(root + prefix, 0o755)
    with os.scandir(root + prefix) as listing:
        entries = list(listing)
    for entry in entries:
        name = prefix + entry.name
        if not entry.is_dir(follow_symlinks=False):
            if name not in kept_files:
                os.unlink(entry.path)
        elif name in wanted:
            wanted.remove(name)
            _clear(root, f"{name}/", wanted, kept_files)
        else:
            remove_path(entry.path)


def as_compiles_see_it(folder: RunFolder, installation: Installation) -> str:
    """The path of that folder's sandbox."""
    return FIXED_SANDBOX if installation.for_compiles else str(folder.sandbox)


class Sandbox:
    def __init__(self, action: Action, folder: RunFolder, installation: Installation) -> None:
        self.action, self.folder, self.root, self._env = action, folder, folder.sandbox, installation.env
        self._toolkit_home = str(installation.toolkit.home) if installation.toolkit else TOOLKIT
        # The paths that its programs see. A job keeps the host's, which it may pass on to Docker.
        self.inside, self._private = str(self.root), str(folder.private)
        self.namespaces = None
        if action.kind == "job" and installation.for_jobs:
            self.namespaces = installation.for_jobs.adding(Mount(str(folder.path), str(folder.path), "write"))
        elif action.kind == "compile" and installation.for_compiles:
            self.inside, self._private = as_compiles_see_it(folder, installation), FIXED_PRIVATE
            self.namespaces = installation.for_compiles.adding(
                Mount(str(folder.private), FIXED_PRIVATE, "write"),
                self._mount("", "read"),
                self._mount(action.cwd or "", "write"),
            )
        self._copies = folder.copies
        self._folders: Sequence[str] = ()
        self._filled = 0.0

    @property
    def cwd(self) -> str:
        return str(Path(self.inside, self.action.cwd or ""))

    def fill(self, inputs: Inputs, cache: InputCache, *folders: str, writable: bool) -> None:
        """Of what was in the sandbox before, only untouched copies of the same inputs stay."""
        action, copies = self.action, self._copies
        files = inputs.files | {path: File(digest=digest) for path, digest in action.watched.items()}
        files = {path: file for path, file in files.items() if path not in action.texts}
        names = _names_of_each(files, inputs.links, action.watched)
        self._check_encoding([*files, *inputs.folders])
        for path, copy in list(copies.items()):
            if path not in files or (copy.digest, copy.names) != (files[path].digest, names[path]):
                del copies[path]
        parents = {os.path.dirname(path) for path in (*files, *action.texts)}
        arrange(self.root, {*parents, *inputs.folders, *folders, action.cwd or ""}, copies.keys())
        # What one step has left there would reach the next, unseen by its key.
        arrange(self.folder.private, set(PRIVATE_FOLDERS.values()))
        self._folders = inputs.folders
        wanted = {names[path] for path in files if not self._is_intact(path)}
        for path in copies.keys() & set(itertools.chain(*wanted)):
            (self.root / path).unlink(missing_ok=True)
        self._filled = time.monotonic()
        try:
            cache.copy({f"{self.root}/{first}": files[first].digest for first, *_ in wanted})
            for group in wanted:
                self._seal(group, files[group[0]], writable=writable)
            for path, text in action.texts.items():
                (self.root / path).write_bytes(data := self.expand(text).encode())
                self._seal((path,), File(digest=digest_of(data)), writable=writable)
        except FileNotFoundError as error:
            raise Failed(
                "damaged", self.anonymise(f"{error.filename} was deleted while it was copied")
            ) from None

    def check_inputs(self, cache: InputCache) -> None:
        """Fails if an input has been changed, replaced or removed since the sandbox was filled."""
        damaged = [path for path in self._copies if not self._is_intact(path)]
        if self.action.kind == "job":
            # A job may change its own inputs. If the worker's copy is spoiled too, something else did.
            damaged = [path for path in damaged if cache.was_damaged(self._copies[path].digest, self._filled)]
        else:
            damaged += (folder for folder in self._folders if not os.path.isdir(f"{self.root}/{folder}"))
        if damaged:
            raise Failed("damaged", f"its input {damaged[0]} was changed or deleted while it ran")

    def command(self, *writable: str) -> Launch:
        """An isolated compile can write to its working folder, and to these."""
        base = {**self._env, **{name: f"{self._private}/{one}" for name, one in PRIVATE_FOLDERS.items()}}
        env = {name: self.expand(value) for name, value in self.action.env.items()}
        # The host's own programs and libraries are still needed. A compile prefers them, and a job its own.
        sides = (base, env) if self.action.kind == "compile" else (env, base)
        for name in env.keys() & set(SEARCH_PATHS):
            env[name] = ":".join(side[name] for side in sides if side.get(name))
        args = [self.expand(arg) for arg in self.action.args]
        namespaces = self.namespaces and self.namespaces.adding(
            *(self._mount(one, "write") for one in writable)
        )
        return Launch(args, {**base, **env}, self.cwd, namespaces=namespaces)

    def on_host(self, path: str) -> str:
        """For a path that a compile has named. No link is followed: it could lead to the worker's files."""
        way, found = os.path.normpath(path).removeprefix(f"{self.inside}/"), str(self.root)
        for step in way.split("/"):
            if step in ("", "..") or os.path.islink(found := f"{found}/{step}"):
                raise Failed("source", f"{self.anonymise(path)} is behind a link, or outside the sandbox")
        return found

    def matching(self, pattern: str) -> list[Path]:
        """The files that a glob matches, and all those in the folders that it matches."""
        with self._blaming_the_action():
            names = Finder(self.root).files(pattern, limit=MAX_OUTPUT_FILES)
        if len(names) > MAX_OUTPUT_FILES:
            raise Failed("source", f"the pattern {pattern!r} matches more than {MAX_OUTPUT_FILES:,} outputs")
        return [self.root / name for name in names]

    def read(self, paths: Iterable[Path]) -> Iterable[tuple[str, File, Content]]:
        """Each output, with its path within the sandbox."""
        for path in paths:
            name = str(path.relative_to(self.root))
            if name.count("/") > MAX_OUTPUT_DEPTH:
                raise Failed(
                    "source", f"an output in {name[:40]!r} lies over {MAX_OUTPUT_DEPTH} folders deep"
                )
            status = path.stat()
            if not os.path.realpath(path).startswith(f"{self.root}/"):
                raise Failed("source", f"the output {name!r} is a link that leaves the sandbox")
            if status.st_size > MAX_BLOB_BYTES:
                raise Failed("source", f"the output {name!r} is larger than 2 GiB")
            if not name.isprintable():
                raise Failed("source", f"the name of the output {name!r} is not printable UTF-8")
            with self._blaming_the_action():
                digest = digest_of_content(content := file_content(path))
            yield name, File(digest=digest, executable=bool(status.st_mode & 0o100)), content

    def anonymise(self, log: str) -> str:
        return log.replace(str(self.root), SANDBOX).replace(self.inside, SANDBOX)

    def expand(self, text: str) -> str:
        return text.replace(SANDBOX, self.inside).replace(TOOLKIT, self._toolkit_home)

    def _mount(self, folder: str, access: Access) -> Mount:
        return Mount(str(self.root / folder), str(Path(self.inside, folder)), access)

    def _is_intact(self, path: str) -> bool:
        copy = self._copies.get(path)
        return bool(copy and copy.stamp and copy.stamp == stamp(f"{self.root}/{path}"))

    def _seal(self, names: tuple[str, ...], file: File, *, writable: bool) -> None:
        """Gives a new copy its mode and its other names, and notes its stamp."""
        first, *others = (f"{self.root}/{name}" for name in names)
        os.chmod(first, (0o755 if file.executable else 0o644) if writable else 0o444)
        if not writable:
            # Long past, so that even the earliest write shows. And each file's own, as gcc takes equal
            # files of equal age for one.
            os.utime(first, (0, zlib.crc32(os.fsencode(names[0])) % LATEST_FILE_TIME))
        for other in others:
            try:
                os.link(first, other)
            except OSError:
                # Some file systems have no hard links, and all have a limit.
                os.symlink(first, other)
        copy = Copy(file.digest, names, stamp(first))
        # The stamp vouches only for what comes after it.
        if digest_of_file(first) != file.digest:
            raise Failed("damaged", f"its input {names[0]} was changed while it was copied")
        self._copies.update(dict.fromkeys(names, copy))

    def _check_encoding(self, paths: Sequence[str]) -> None:
        """A source names its headers in bytes, which another locale would not give them."""
        if self.action.kind == "compile" and (odd := next(itertools.filterfalse(is_utf8, paths), None)):
            raise Failed("host", f"the worker cannot write the name {odd!a}. Start it in a UTF-8 locale")

    @contextlib.contextmanager
    def _blaming_the_action(self) -> Iterator[None]:
        """An output that is locked, removed or too deep is no fault of the host."""
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.ENOENT, errno.ENAMETOOLONG):
                raise
            cause = f"cannot read the output {self.anonymise(str(error.filename))[:200]!r}: {error.strerror}"
            raise Failed("source", cause) from error


def _names_of_each(
    files: Mapping[str, File], links: Mapping[str, str], watched: Mapping[str, str]
) -> dict[str, tuple[str, ...]]:
    """For each path, all the paths of its file. Equal libraries are one, as a tree links to them."""
    groups = defaultdict(list)
    for path, file in sorted(files.items()):
        groups[file.digest, "" if path in watched else links.get(path, path)].append(path)
    return {path: names for names in map(tuple, groups.values()) for path in names}
