"""Asks git which commits a tree has gained, and which files each has changed."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from farm.cann.affected.operators import ChangedFiles
from farm.errors import InputError
from farm.system.git import CHANGES, COMMIT_SHOWN, DIRTY, SUBMODULE_MODE, Change, git, git_line

MAX_COMMITS = 1000


class Commit(NamedTuple):
    id: str
    author: str
    subject: str
    # By path from the tree's root. It is empty if git does not have the commit's parent.
    changes: ChangedFiles


class NewCommits(NamedTuple):
    # Newest first.
    commits: list[Commit]
    # Why they may not be all that has changed, and the cure.
    doubt: str = ""


def commits_between(folder: Path, old: str, new: str) -> NewCommits:
    old, new = old.removesuffix(DIRTY), new.removesuffix(DIRTY)
    if old == new:
        return NewCommits([])
    since, fetch = old[:COMMIT_SHOWN], "Fetch the history, as with `git fetch --unshallow`."
    options = ["-z", "--raw", "-c", "--no-abbrev", "--no-renames", "--relative", "--no-show-signature"]
    options += ["--ignore-submodules=none", f"-{MAX_COMMITS}", "--format=%x01%H%x00%P%x00%an%x00%s"]
    try:
        text = os.fsdecode(git(folder, "log", *options, "--end-of-options", f"{old}..{new}", "--"))
    except InputError as error:
        lacks_it = git_line(folder, "cat-file", "-e", "--end-of-options", old) is None
        return NewCommits([], f"git does not have commit {since}. {fetch}" if lacks_it else str(error))
    records = [record.split("\0") for record in f"\0{text}".split("\0\1")[1:]]
    # To git, a commit without its parent has added every file.
    commits = [
        Commit(commit, author, subject, _changes(folder, words if parents else []))
        for commit, parents, author, subject, *words in records
    ]
    if not all(parents for _, parents, *_ in records):
        return NewCommits(commits, f"git's history does not reach back to commit {since}. {fetch}")
    if len(commits) == MAX_COMMITS:
        return NewCommits(commits, f"farm has read only the last {MAX_COMMITS:,} commits since {since}.")
    if git_line(folder, "merge-base", "--is-ancestor", "--end-of-options", old, new) is None:
        return NewCommits(
            commits, f"The history no longer has commit {since}, so what that had may be undone."
        )
    return NewCommits(commits)


def _changes(folder: Path, words: list[str]) -> ChangedFiles:
    files: dict[str, Change] = {}
    folders, blobs = set(), {}
    for path, facts in _raw_lines(words):
        # A merge has a mode and a blob for each parent, and lists the files that differ from them all.
        modes = facts[: (len(facts) - 1) // 2]
        files[path], blobs[path] = CHANGES.get(facts[-1][0], "changed"), facts[len(modes)]
        if SUBMODULE_MODE in modes:
            folders.add(path)

    def earlier(path: str) -> bytes:
        is_absent = files[path] == "added" or path in folders
        return b"" if is_absent else git(folder, "cat-file", "blob", blobs[path])

    return ChangedFiles(files, frozenset(folders), earlier)


def _raw_lines(words: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Each path, with its modes, its blobs and its status."""
    given = filter(None, words)
    for facts, path in zip(given, given, strict=False):
        yield path, facts.lstrip("\n:").split()
