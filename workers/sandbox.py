"""The folder in which one action runs: exactly its inputs going in, and its outputs coming out."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from farm.action import SANDBOX, Action, File, Inputs
from farm.globs import Finder
from farm.snapshot import MAX_FILE_BYTES
from workers.input_cache import InputCache
from workers.process import Command
from workers.run import Failed
from workers.run_folders import arrange

MAX_OUTPUT_FILES = 100_000
SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH")


class Sandbox:
    def __init__(self, action: Action, root: Path) -> None:
        self.action = action
        self.root = root

    def fill(self, inputs: Inputs, cache: InputCache, *folders: str, writable: bool) -> None:
        """Whatever was in the sandbox before is removed."""
        action = self.action
        files = inputs.files | {path: File(digest=digest) for path, digest in action.watched.items()}
        parents = {os.path.dirname(path) for path in (*files, *action.texts)}
        arrange(self.root, {*parents, *inputs.folders, *folders, action.cwd or ""})
        # A text is written in place of a file, never through a link to the shared copy.
        linked = {path: file for path, file in files.items() if path not in action.texts}
        cache.place(linked, str(self.root), writable=writable)
        for path, text in action.texts.items():
            (self.root / path).write_bytes(self.expand(text).encode())

    def command(self, base: Mapping[str, str]) -> Command:
        env = {name: self.expand(value) for name, value in self.action.env.items()}
        # The host's own programs and libraries are still needed. A compile prefers them, and a job its own.
        sides = (base, env) if self.action.kind == "compile" else (env, base)
        for name in env.keys() & set(SEARCH_PATHS):
            env[name] = ":".join(side[name] for side in sides if side.get(name))
        args = [self.expand(arg) for arg in self.action.args]
        return Command(args, {**base, **env}, str(self.root / (self.action.cwd or "")))

    def matching(self, pattern: str) -> list[Path]:
        """The files that a glob matches, and all those in the folders that it matches."""
        with self._blaming_the_action():
            names = sorted(itertools.islice(Finder(self.root).files(pattern), MAX_OUTPUT_FILES + 1))
        if len(names) > MAX_OUTPUT_FILES:
            raise Failed("source", f"the pattern {pattern!r} matches more than {MAX_OUTPUT_FILES:,} outputs")
        return [self.root / name for name in names]

    def read(self, paths: Iterable[Path]) -> Iterable[tuple[str, bytes, bool]]:
        """Each file's path within the sandbox, its contents, and whether it is executable."""
        for path in paths:
            name, status = str(path.relative_to(self.root)), path.stat()
            if not os.path.realpath(path).startswith(f"{self.root}/"):
                raise Failed("source", f"the output {name!r} is a link that leaves the sandbox")
            if status.st_size > MAX_FILE_BYTES:
                raise Failed("source", f"the output {name!r} is larger than 2 GiB")
            if not name.isprintable():
                raise Failed("source", f"the name of the output {name!r} is not printable UTF-8")
            with self._blaming_the_action():
                data = path.read_bytes()
            yield name, data, bool(status.st_mode & 0o100)

    def anonymise(self, log: str) -> str:
        return log.replace(str(self.root), SANDBOX)

    def expand(self, text: str) -> str:
        return text.replace(SANDBOX, str(self.root))

    @contextlib.contextmanager
    def _blaming_the_action(self) -> Iterator[None]:
        """An output that was locked or removed is no fault of the host, so another would do no better."""
        try:
            yield
        except (PermissionError, FileNotFoundError) as error:
            cause = self.anonymise(f"cannot read the output {error.filename!r}: {error.strerror}")
            raise Failed("source", cause) from error
