"""Asks git what a tree is at, and which commits it has gained."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from farm.errors import InputError
from farm.system.git import git, git_line

MAX_COMMITS = 1000


class Commit(NamedTuple):
    id: str
    author: str
    subject: str
    # Relative to the tree.
    files: frozenset[str]

    def touches(self, files: Collection[str], folder_name: str) -> bool:
        return any(path in files or folder_name in path.split("/")[:-1] for path in self.files)


def commit_of(folder: Path) -> str | None:
    """The checkout's commit, with "-dirty" after it if tracked files were edited."""
    return git_line(folder, "describe", "--always", "--dirty", "--abbrev=64", "--exclude=*")


def commits_between(folder: Path, old: str, new: str) -> list[Commit] | None:
    """Newest first. None if git cannot say, as in a shallow clone."""
    span = "..".join(commit.removesuffix("-dirty") for commit in (old, new))
    options = ["-z", "--name-only", "--no-renames", "--relative", "--no-show-signature", f"-{MAX_COMMITS}"]
    try:
        found = git(folder, "log", *options, "--format=%x01%H%x00%an%x00%s", "--end-of-options", span, "--")
    except InputError:
        return None
    text = found.decode(errors="replace")
    records = (record.split("\0") for record in f"\0{text}".split("\0\1")[1:])
    return [
        Commit(commit, author, subject, frozenset(name.lstrip("\n") for name in names))
        for commit, author, subject, *names in records
    ]
