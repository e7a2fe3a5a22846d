"""Asks git about a checkout."""

import os
import subprocess
from pathlib import Path
from typing import Literal, NamedTuple

from farm.errors import InputError

GIT_SECONDS = 60
# The digits of a commit's id that reports show.
COMMIT_SHOWN = 12
# In a clone of another checkout, origin/HEAD is whatever branch that was on.
MAIN_BRANCHES = ("origin/main", "origin/master", "origin/HEAD", "main", "master")
Change = Literal["changed", "added", "deleted"]
_CHANGES: dict[str, Change] = {"A": "added", "D": "deleted"}
# How a line of `git diff --raw` starts.
_SUBMODULE, _LINK = ":160000", ":120000"


class Difference(NamedTuple):
    path: str
    how: Change
    is_tracked: bool
    is_folder: bool


def git(folder: Path, *args: str) -> bytes:
    command = ["git", "--no-optional-locks", *args]
    try:
        return subprocess.run(
            command, cwd=folder, capture_output=True, timeout=GIT_SECONDS, check=True
        ).stdout
    except subprocess.CalledProcessError as error:
        cause = " ".join(error.stderr.decode(errors="replace").split())
    except subprocess.TimeoutExpired:
        cause = f"it did not answer within {GIT_SECONDS} s."
    except OSError as error:
        cause = f"{error.strerror}. Install git."
    raise InputError(f"`git {args[0]}` failed in {folder}: {cause}")


def git_line(folder: Path, *args: str) -> str | None:
    """None if git has no answer."""
    try:
        return os.fsdecode(git(folder, *args)).strip()
    except InputError:
        return None


class Checkout:
    """Its paths are relative to `folder`, which may lie anywhere within it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._top = Path(os.fsdecode(git(folder, "rev-parse", "--show-toplevel")).removesuffix("\n"))
        self.is_ignored = git_line(folder, "check-ignore", ".") is not None

    def commit(self, name: str) -> str | None:
        return git_line(self._top, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")

    def branch_point(self, commit: str) -> str:
        """A shallow clone may have no common ancestor. The commit itself then gives more changes."""
        return git_line(self._top, "merge-base", "HEAD", commit) or commit

    def changes_since(self, commit: str) -> list[Difference]:
        """Committed or not, and with the files that are neither tracked nor ignored."""
        words = self._words("diff", "-z", "--raw", "--no-renames", "--ignore-submodules=none", commit, "--")
        found = [
            self._difference(path, "added", is_tracked=False)
            for path in self._words("ls-files", "-z", "--others", "--exclude-standard")
        ]
        for facts, path in zip(words[::2], words[1::2], strict=True):
            one = self._difference(path, _CHANGES.get(facts[-1], "changed"), is_tracked=True)
            # A deleted link may have led to a folder, if its name is like one.
            was_folder = facts.startswith(_SUBMODULE) or (facts.startswith(_LINK) and not Path(path).suffix)
            found.append(one._replace(is_folder=one.is_folder or was_folder))
        return found

    def tracks_any(self, folder: str) -> bool:
        return bool(git(self._folder, "--literal-pathspecs", "ls-files", "--", folder))

    def file_at(self, commit: str, path: str) -> bytes:
        return git(
            self._top, "cat-file", "blob", f"{commit}:{os.path.relpath(self._folder / path, self._top)}"
        )

    def _difference(self, path: str, how: Change, *, is_tracked: bool) -> Difference:
        full = self._top / path
        return Difference(os.path.relpath(full, self._folder), how, is_tracked, os.path.isdir(full))

    def _words(self, *args: str) -> list[str]:
        return os.fsdecode(git(self._top, *args)).split("\0")[:-1]
