"""The folder in which one action runs: exactly its inputs going in, and its outputs coming out."""

import glob
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from farm.action import SANDBOX, Action, File, Inputs
from farm.snapshot import MAX_FILE_BYTES
from workers.input_cache import InputCache
from workers.process import Command


class BadOutput(Exception):
    pass


class Sandbox:
    def __init__(self, action: Action, root: Path) -> None:
        self.action = action
        self.root = root

    def fill(self, inputs: Inputs, cache: InputCache, *, writable: bool) -> None:
        action = self.action
        files = inputs.files | {path: File(digest=digest) for path, digest in action.watched.items()}
        parents = {os.path.dirname(path) for path in (*files, *action.texts)}
        made = {""}

        def make(folder: str) -> None:
            if folder not in made:
                make(os.path.dirname(folder))
                os.mkdir(f"{self.root}/{folder}")
                made.add(folder)

        self.root.mkdir(parents=True, exist_ok=True)
        for folder in (*parents, *inputs.folders, action.cwd or ""):
            make(folder)
        # A text is written in place of a file, never through a link to the shared copy.
        linked = {path: file for path, file in files.items() if path not in action.texts}
        cache.place(linked, str(self.root), writable=writable)
        for path, text in action.texts.items():
            (self.root / path).write_bytes(self.expand(text).encode())

    def command(self, base: Mapping[str, str]) -> Command:
        env = {name: self.expand(value) for name, value in self.action.env.items()}
        # The host's own libraries are still needed. A compile prefers them, and a job its own.
        if paths := [side["LD_LIBRARY_PATH"] for side in (base, env) if side.get("LD_LIBRARY_PATH")]:
            env["LD_LIBRARY_PATH"] = ":".join(paths if self.action.kind == "compile" else reversed(paths))
        args = [self.expand(arg) for arg in self.action.args]
        return Command(args, {**base, **env}, str(self.root / (self.action.cwd or "")))

    def matching(self, pattern: str) -> list[Path]:
        """The files that a glob matches, and all those in the folders that it matches."""
        found = (self.root / name for name in glob.glob(pattern, root_dir=self.root, recursive=True))
        paths = (path for match in found for path in (match.rglob("*") if match.is_dir() else [match]))
        return sorted({path for path in paths if path.is_file()})

    def read(self, paths: Iterable[Path]) -> Iterable[tuple[str, bytes, bool]]:
        """Each file's path within the sandbox, its contents, and whether it is executable."""
        for path in paths:
            name, status = str(path.relative_to(self.root)), path.stat()
            if not os.path.realpath(path).startswith(f"{self.root}/"):
                raise BadOutput(f"the output {name!r} is a link that leaves the sandbox")
            if status.st_size > MAX_FILE_BYTES:
                raise BadOutput(f"the output {name!r} is larger than 2 GiB")
            if not name.isprintable():
                raise BadOutput(f"the name of the output {name!r} is not printable UTF-8")
            yield name, path.read_bytes(), bool(status.st_mode & 0o100)

    def anonymise(self, log: str) -> str:
        return log.replace(str(self.root), SANDBOX)

    def expand(self, text: str) -> str:
        return text.replace(SANDBOX, str(self.root))
