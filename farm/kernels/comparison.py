"""What `--changed` compares a tree with, and the files that differ."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

from farm.cann.affected.operators import ChangedFiles, may_select_any
from farm.cann.prepare.repository import MARKS_OF_MADE_FOLDERS, may_be_read
from farm.cann.prepare.state import TreeState
from farm.errors import InputError
from farm.system.git import Change, ChangedPath, Checkout, short_ref

MAIN_BRANCHES = ("main", "master")


class Comparison(NamedTuple):
    # The branch that was compared with, and the commit at which HEAD left it. None if there is none.
    ref: str | None
    since: str | None
    changes: ChangedFiles
    # What git cannot show, and farm's record of preparing can.
    hidden: ChangedFiles
    # Why every operator is selected without a look at the files, if it is.
    unknown: str = ""
    # HEAD is on that branch, so none of its commits counts.
    only_uncommitted: bool = False
    warning: str = ""


def compare(state: TreeState, ref: str | None, *, has_output: bool) -> Comparison:
    """With no `ref`, it compares with the main branch. That is what a pull request has changed.

    With `has_output`, an earlier build's notes can tell what is outdated.
    """
    checkout = _checkout_of(state.tree.root)
    full_name, commit = (
        _main_branch(checkout) if ref is None else _named_commit(checkout, ref, state.tree.root)
    )
    if not commit:
        why = "git has no main branch to compare with. Fetch one, or name it after --changed"
        return Comparison(None, None, ChangedFiles({}), ChangedFiles({}), why)
    name, since, head = ref or short_ref(full_name), checkout.branch_point(commit), checkout.commit("HEAD")
    is_own_branch = since == head and ref != "HEAD" and checkout.is_on(full_name)
    found = _differences(state, checkout, since)
    # Without a remote or a history, nothing tells which commits of the main branch are new.
    knows_no_base = is_own_branch and (full_name.startswith("refs/heads/") or checkout.is_shallow())
    hidden = _hidden_changes(state, checkout, found, even_committed=knows_no_base)
    changes = _as_changes(found, checkout, since)
    if since != head or may_select_any(state, changes):
        return Comparison(name, since, changes, hidden, only_uncommitted=since == head)
    warning = f"--changed found no difference: {name} has this commit, and no source is edited."
    advice = "Name an earlier commit after --changed, or leave the flag out."
    if is_own_branch and (parent := checkout.commit("HEAD^")):
        changes = _as_changes(_differences(state, checkout, parent), checkout, parent)
        return Comparison(
            "HEAD^", parent, changes, hidden, warning=f"{warning} farm compares with its parent."
        )
    is_cut_off = is_own_branch and checkout.is_shallow() and not has_output
    unknown = "this shallow clone has no earlier commit to compare with" if is_cut_off else ""
    return Comparison(name, since, changes, hidden, unknown, True, f"{warning} {advice}")


def _main_branch(checkout: Checkout) -> tuple[str, str | None]:
    """A clone's origin/HEAD is whatever branch its source was on, which may be the one to be built."""
    default = checkout.full_name("refs/remotes/origin/HEAD")
    names = [
        *(f"refs/remotes/origin/{branch}" for branch in MAIN_BRANCHES),
        *([default] if default and not checkout.is_on(default) else []),
        *(f"refs/heads/{branch}" for branch in MAIN_BRANCHES),
    ]
    return next(((name, commit) for name in names if (commit := checkout.commit(name))), ("", None))


def _named_commit(checkout: Checkout, ref: str, root: Path) -> tuple[str, str]:
    if not (commit := checkout.commit(ref)):
        raise InputError(
            f"--changed: git knows no commit {ref!r} in {root}. Fetch it, or correct the name. "
            "An operator's name goes before --changed."
        )
    return checkout.full_name(ref), commit


def uncommitted_edits(state: TreeState) -> ChangedFiles:
    """Of the files that git does not track, only sources count."""
    checkout = Checkout(state.tree.root)
    found = _differences_in_git(state, checkout, "HEAD")
    return _as_changes([one for one in found if one.is_tracked or may_be_read(one.path)], checkout, "HEAD")


def _differences_in_git(state: TreeState, checkout: Checkout, since: str) -> list[ChangedPath]:
    tree = state.tree
    copies = f"{tree.build_name}/tbe/ascendc/"
    tracks_copies = any(path.startswith(copies) for path in checkout.tracked)

    def counts(one: ChangedPath) -> bool:
        """Where git is not told to ignore them, all that cmake or pip has made would seem new."""
        if one.is_tracked or (tracks_copies and one.path.startswith(copies)):
            return True
        top = tree.root / Path(one.path).parts[0]
        is_made = any((top / mark).is_file() for mark in MARKS_OF_MADE_FOLDERS)
        return not (is_made or state.files.is_in_dependency(f"{one.path}/"))

    return list(filter(counts, checkout.changes_since(since)))


def _differences(state: TreeState, checkout: Checkout, since: str) -> list[ChangedPath]:
    found = {one.path: one for one in _differences_in_git(state, checkout, since)}
    # cmake takes a source even if git ignores it.
    for path in set(state.files.listing.files) - checkout.tracked - state.files.listing.linked:
        is_own = not state.files.is_in_dependency(path) and checkout.submodules.isdisjoint(
            map(str, Path(path).parents)
        )
        if is_own and may_be_read(path):
            found.setdefault(path, ChangedPath(path, "added", is_tracked=False, is_folder=False))
    return sorted(found.values())


def _as_changes(found: list[ChangedPath], checkout: Checkout, since: str) -> ChangedFiles:
    files = {one.path: one.how for one in found}

    def earlier(path: str) -> bytes:
        return b"" if files[path] == "added" else checkout.file_at(since, path)

    return ChangedFiles(files, frozenset(one.path for one in found if one.is_folder), cache(earlier))


def _hidden_changes(
    state: TreeState, checkout: Checkout, shown: list[ChangedPath], *, even_committed: bool
) -> ChangedFiles:
    if not ((record := state.saved_record) and record.sources):
        return ChangedFiles({})
    first = {path: digest for path, digest in (record.sources | record.edited).items() if digest}
    files: dict[str, Change] = {}
    for path, how in state.changes_from(first).items():
        is_unseen = path not in checkout.tracked and (
            state.files.is_in_dependency(path) or path in state.files.listing.linked
        )
        if is_unseen or (even_committed and may_be_read(path)):
            files[path] = how
    for one in shown:
        files.pop(one.path, None)
    return ChangedFiles(files)


def _checkout_of(root: Path) -> Checkout:
    try:
        checkout = Checkout(root)
    except InputError as error:
        raise InputError(f"--changed needs a git checkout. {error}") from None
    if checkout.is_ignored:
        raise InputError(f"--changed needs a git checkout, and the one around {root} ignores it.")
    return checkout
