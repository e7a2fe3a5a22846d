"""Asks git about a checkout."""

import os
import re
import subprocess
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from farm.errors import InputError

GIT_SECONDS = 60
# The digits of a commit's id that reports show.
COMMIT_SHOWN = 12
DIRTY = "-dirty"
# A hook or a CI system may leave these set. They would lead git to other files, or make it overlook some.
_MISLEADING = (
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_NAMESPACE",
    "GIT_COMMON_DIR",
    "GIT_GRAFT_FILE",
)
_THOROUGH = ("core.fsmonitor=", "core.trustctime=true", "core.checkStat=default", "core.untrackedCache=false")
Change = Literal["changed", "added", "deleted"]
CHANGES: dict[str, Change] = {"A": "added", "D": "deleted"}
SUBMODULE_MODE = "160000"
# How a line of `git diff --raw` starts.
_SUBMODULE, _LINK = f":{SUBMODULE_MODE}", ":120000"


class ChangedPath(NamedTuple):
    path: str
    how: Change
    is_tracked: bool
    is_folder: bool


def git(folder: Path, *args: str) -> bytes:
    command = ["git", "--no-optional-locks", "--no-replace-objects"]
    command += [*(word for setting in _THOROUGH for word in ("-c", setting)), *args]
    env = {
        name: value
        for name, value in os.environ.items()
        if name not in _MISLEADING and "PATHSPECS" not in name
    }
    try:
        return subprocess.run(
            command, cwd=folder, env=env, capture_output=True, timeout=GIT_SECONDS, check=True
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


def commit_of(folder: Path) -> str | None:
    """The checkout's commit, with DIRTY after it if tracked files were edited."""
    # `git describe --dirty` would lock the index, and so could fail a command of the user's.
    status = git_line(
        folder, "status", "--porcelain=v2", "--branch", "--no-ahead-behind", "--untracked-files=no"
    )
    if not (head := re.search(r"(?m)^# branch.oid (\w+)$", status or "")):
        return None
    return head[1] + DIRTY * any(not line.startswith("#") for line in (status or "").splitlines())


def name_and_head(folder: Path) -> tuple[str, str]:
    """The name is the end of the origin's URL, which all clones share. Without that, it is the folder's."""
    if not (found := git_line(folder, "rev-parse", "HEAD", "--show-toplevel")):
        return folder.absolute().name, ""
    head, _, top = found.partition("\n")
    url = git_line(folder, "config", "--get", "remote.origin.url") or top
    # A URL with no path would end in its login.
    name = re.split(r"[/:@]", re.sub(r"(/?\.git)?/*([?#].*)?$", "", url))[-1]
    return name, head


def short_ref(name: str) -> str:
    return name.removeprefix("refs/heads/").removeprefix("refs/remotes/")


class Checkout:
    """Its paths are relative to `folder`, which may lie anywhere within it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._top = Path(os.fsdecode(git(folder, "rev-parse", "--show-toplevel")).removesuffix("\n"))
        self.is_ignored = git_line(folder, "check-ignore", ".") is not None

    def commit(self, name: str) -> str | None:
        return git_line(self._top, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")

    def full_name(self, name: str) -> str:
        """That of the branch or tag which a name leads to. It is empty for any other name."""
        return (
            git_line(self._top, "rev-parse", "--verify", "--symbolic-full-name", "--end-of-options", name)
            or ""
        )

    def is_on(self, branch: str) -> bool:
        """Whether it is HEAD's own branch, here or on a remote. CI checks out a branch's commit alone."""
        own = git_line(self._top, "symbolic-ref", "HEAD")
        if not own:
            return bool(branch) and self.commit(branch) == self.commit("HEAD")
        return branch == own or (
            branch.startswith("refs/remotes/") and branch.split("/", 3)[-1] == short_ref(own)
        )

    def is_shallow(self) -> bool:
        return git_line(self._top, "rev-parse", "--is-shallow-repository") == "true"

    @cached_property
    def tracked(self) -> set[str]:
        return set(self._index)

    @cached_property
    def submodules(self) -> set[str]:
        return {path for path, (_, mode, _) in self._index.items() if mode == SUBMODULE_MODE}

    def branch_point(self, commit: str) -> str:
        """A shallow clone may have no common ancestor. The commit itself then gives more changes."""
        return git_line(self._top, "merge-base", "HEAD", commit) or commit

    def changes_since(self, commit: str) -> list[ChangedPath]:
        """Committed or not, and with the files that are neither tracked nor ignored."""
        words = self._words("diff", "-z", "--raw", "--no-renames", "--ignore-submodules=none", commit, "--")
        found = [
            self._changed_path(path, "added", is_tracked=False)
            for path in self._words("ls-files", "-z", "--others", "--exclude-standard")
        ]
        for facts, path in zip(words[::2], words[1::2], strict=True):
            one = self._changed_path(path, CHANGES.get(facts[-1], "changed"), is_tracked=True)
            # A deleted link may have led to a folder, if its name is like one.
            was_folder = facts.startswith(_SUBMODULE) or (facts.startswith(_LINK) and not Path(path).suffix)
            found.append(one._replace(is_folder=one.is_folder or was_folder))
        return [*self._overlooked(), *found]

    def file_at(self, commit: str, path: str) -> bytes:
        return git(
            self._top, "cat-file", "blob", f"{commit}:{os.path.relpath(self._folder / path, self._top)}"
        )

    def _overlooked(self) -> Iterator[ChangedPath]:
        """git does not look at a file that is marked assume-unchanged or skip-worktree."""
        for path, (tag, _, blob) in self._index.items():
            if tag == "S" or tag.islower():
                if not os.path.lexists(self._folder / path):
                    # A sparse checkout leaves files out on purpose.
                    yield from [ChangedPath(path, "deleted", True, False)] * (tag == "h")
                elif git_line(self._folder, "hash-object", "--", path) != blob:
                    yield ChangedPath(path, "changed", True, False)

    @cached_property
    def _index(self) -> dict[str, list[str]]:
        """Each file's tag, mode and blob."""
        words = os.fsdecode(git(self._folder, "ls-files", "-z", "-v", "--stage")).split("\0")[:-1]
        return {path: facts.split()[:3] for facts, _, path in (word.partition("\t") for word in words)}

    def _changed_path(self, path: str, how: Change, *, is_tracked: bool) -> ChangedPath:
        full = self._top / path
        return ChangedPath(os.path.relpath(full, self._folder), how, is_tracked, os.path.isdir(full))

    def _words(self, *args: str) -> list[str]:
        return os.fsdecode(git(self._top, *args)).split("\0")[:-1]
