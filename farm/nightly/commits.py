"""Asks git which commits a tree has gained, and which files each has changed."""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from farm.cann.affected.operators import ChangedFiles
from farm.errors import InputError
from farm.system.git import CHANGES, COMMIT_SHOWN, DIRTY, SUBMODULE_MODE, Change, git, git_line

MAX_COMMITS = 1000
_RAW = ("-z", "--raw", "--no-abbrev", "--no-renames", "--relative", "--ignore-submodules=none")


class _FileChange(NamedTuple):
    how: Change
    is_submodule: bool
    earlier_blob: str


class Commit(NamedTuple):
    id: str
    author: str
    subject: str
    # By path from the tree's root. It is a call, since git must be asked again about each merge.
    changes: Callable[[], ChangedFiles]


class NewCommits(NamedTuple):
    # Newest first.
    commits: list[Commit]
    # Why they may not be all that has changed, and the cure.
    doubt: str = ""
    # git lacks some of them, and may have them another night.
    is_cut_off: bool = False


def commits_between(folder: Path, old: str, new: str) -> NewCommits:
    old, new = old.removesuffix(DIRTY), new.removesuffix(DIRTY)
    if old == new:
        return NewCommits([])
    since, fetch = old[:COMMIT_SHOWN], "Fetch the history, as with `git fetch --unshallow`."
    options = [*_RAW, "--no-show-signature", f"-{MAX_COMMITS + 1}", "--format=%x01%H%x00%P%x00%an%x00%s"]
    try:
        text = os.fsdecode(git(folder, "log", *options, "--end-of-options", f"{old}..{new}", "--"))
    except InputError as error:
        lacks_it = git_line(folder, "cat-file", "-e", "--end-of-options", old) is None
        return NewCommits([], f"git does not have commit {since}. {fetch}" if lacks_it else str(error), True)
    records = [record.split("\0") for record in f"\0{text}".split("\0\1")[1:]]
    commits = [
        Commit(commit, author, subject, cache(partial(_changes, folder, commit, parents.split(), words)))
        for commit, parents, author, subject, *words in records
    ]
    if not all(parents for _, parents, *_ in records):
        return NewCommits(commits, f"git's history does not reach back to commit {since}. {fetch}", True)
    if len(commits) > MAX_COMMITS:
        return NewCommits(commits[:-1], f"farm has read only the last {MAX_COMMITS:,} commits since {since}.")
    if git_line(folder, "merge-base", "--is-ancestor", "--end-of-options", old, new) is None:
        return NewCommits(
            commits, f"The history no longer has commit {since}, so what that had may be undone."
        )
    return NewCommits(commits)


def _changes(folder: Path, commit: str, parents: Sequence[str], words: Sequence[str]) -> ChangedFiles:
    # To git, a commit without its parent has added every file.
    found = _made_by_merge(folder, commit, parents) if parents[1:] else _parse(words if parents else [])

    def earlier(path: str) -> bytes:
        one = found[path]
        return (
            b""
            if one.how == "added" or one.is_submodule
            else git(folder, "cat-file", "blob", one.earlier_blob)
        )

    submodules = frozenset(path for path, one in found.items() if one.is_submodule)
    return ChangedFiles({path: one.how for path, one in found.items()}, submodules, earlier)


def _made_by_merge(folder: Path, merge: str, parents: Sequence[str]) -> dict[str, _FileChange]:
    """All that a merge has done beyond taking each file from the one side that had changed it."""

    def diff(*commits: str) -> dict[str, _FileChange]:
        return _parse(os.fsdecode(git(folder, "diff", *_RAW, *commits, "--")).split("\0"))

    one, other = parents[:2]
    base = git_line(folder, "merge-base", one, other) or one
    sides = {parent: diff(base, parent).keys() for parent in (one, other)}
    return {
        path: change
        for parent, opposite in ((other, one), (one, other))
        for path, change in diff(parent, merge).items()
        if path in sides[parent] or path not in sides[opposite]
    }


def _parse(words: Iterable[str]) -> dict[str, _FileChange]:
    """git gives a file's modes, blobs and status in one word, and its path in the next."""
    found, given = {}, filter(None, words)
    for facts, path in zip(given, given, strict=False):
        old_mode, mode, blob, _, status = facts.lstrip("\n:").split()
        found[path] = _FileChange(CHANGES.get(status, "changed"), SUBMODULE_MODE in (old_mode, mode), blob)
    return found
