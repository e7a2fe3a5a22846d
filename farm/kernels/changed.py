"""`--changed`: asks git what has changed in a tree, and finds the operators that this can affect."""

from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from farm.cann.affected.operators import Changes, affected
from farm.cann.compiler.environment import toolkit_home
from farm.cann.inputs.sources import SourceScanner
from farm.cann.plan.plan import Plan, with_operators
from farm.cann.tree import Tree
from farm.errors import InputError
from farm.kernels.output_root import read_provenance
from farm.settings import Settings
from farm.store.snapshot import Snapshot
from farm.system.git import COMMIT_SHOWN, MAIN_BRANCHES, Checkout, Difference
from farm.system.text import counted


class Changed(NamedTuple):
    # The branch that was compared with, and the commit at which HEAD left it. None if there is none.
    ref: str | None
    since: str | None
    # By SOC and type.
    reasons: dict[tuple[str, str], str]
    # HEAD is on that branch, so none of its commits counts.
    only_uncommitted: bool = False

    def narrow(self, plan: Plan) -> Plan:
        return with_operators(plan, [one for one in plan.operators if (plan.soc, one.type) in self.reasons])

    def within(self, plans: Sequence[Plan]) -> "Changed":
        kept = [(plan.soc, operator.type) for plan in plans for operator in plan.operators]
        return self._replace(reasons={key: self.reasons[key] for key in kept})

    def lines(self) -> Iterator[str]:
        since = f" since {self.ref} ({self.since[:COMMIT_SHOWN]})" if self.since else ""
        types = {op_type for _, op_type in self.reasons}
        which = "uncommitted changes" if self.only_uncommitted else "changes"
        found = f"{counted(len(types), 'operator')}:" if types else "none of the selected operators."
        yield f"The {which}{since} can affect {found}"
        by_reason: dict[str, dict[str, None]] = {}
        for (_, op_type), reason in self.reasons.items():
            by_reason.setdefault(reason, {})[op_type] = None
        for reason, own in by_reason.items():
            yield f"  {'Each' if len(own) == len(types) > 8 else ', '.join(own)}: {reason}."

    def as_json(self) -> dict[str, Any]:
        operators = [
            {"soc": soc, "type": op_type, "why": why} for (soc, op_type), why in self.reasons.items()
        ]
        return {"since": self.since, "operators": operators}


def find_changed(
    plans: Sequence[Plan], roots: Sequence[Path], ref: str | None, settings: Settings
) -> Changed:
    """With no `ref`, it compares with the main branch. That is what a pull request has changed.

    A plan gets a warning if its output root has outdated kernels that the changes do not select.
    """
    tree, checkout = plans[0].tree, _checkout_of(plans[0].tree)
    names = [ref] if ref is not None else MAIN_BRANCHES
    name, commit = next(((one, found) for one in names if (found := checkout.commit(one))), (None, None))
    if commit is None and ref is not None:
        raise InputError(
            f"--changed: git knows no commit {ref!r} in {tree.root}. Fetch it, or correct the name. "
            "An operator's name goes before --changed."
        )
    if commit is None:
        why = "git has no main branch to compare with. Fetch one, or name it after --changed"
        return Changed(None, None, {(plan.soc, one.type): why for plan in plans for one in plan.operators})
    since, snapshot = checkout.branch_point(commit), Snapshot(settings.home)
    changes = _changes_of(tree, checkout, since)
    scanner = SourceScanner(tree, snapshot, settings.extra_inputs, toolkit_home(settings.toolkit_env))
    reasons = {
        (plan.soc, op_type): why
        for plan in plans
        for op_type, why in affected(plan, changes, scanner, snapshot).items()
    }
    for plan, root in zip(plans, roots, strict=True):
        notes = read_provenance(root, plan.soc)
        published = (
            one for one in plan.operators if (plan.soc, one.type) not in reasons and one.folder in notes
        )
        if outdated := [
            one.type for one in published if notes[one.folder].sources != scanner.sources(one.script).digest
        ]:
            plan.warnings.append(
                f"{root} has kernels from other sources, which --changed does not select: "
                f"{', '.join(outdated)}. Build without --changed to replace them."
            )
    return Changed(name, since, reasons, only_uncommitted=since == checkout.commit("HEAD"))


def _changes_of(tree: Tree, checkout: Checkout, since: str) -> Changes:
    copies = f"{tree.build_name}/tbe/ascendc/"
    tracks_copies = checkout.tracks_any(copies)

    def counts(one: Difference) -> bool:
        """Where git is not told to ignore them, all that cmake or pip has made would seem new."""
        if one.is_tracked or (tracks_copies and one.path.startswith(copies)):
            return True
        top = tree.root / Path(one.path).parts[0]
        return not any((top / mark).is_file() for mark in ("CMakeCache.txt", "pyvenv.cfg"))

    found = list(filter(counts, checkout.changes_since(since)))
    files, folders = (
        {one.path: one.how for one in found},
        frozenset(one.path for one in found if one.is_folder),
    )

    def earlier(path: str) -> bytes:
        return b"" if files.get(path, "added") == "added" else checkout.file_at(since, path)

    return Changes(files, folders, cache(earlier))


def _checkout_of(tree: Tree) -> Checkout:
    try:
        checkout = Checkout(tree.root)
    except InputError as error:
        raise InputError(f"--changed needs a git checkout. {error}") from None
    if checkout.is_ignored:
        raise InputError(f"--changed needs a git checkout, and the one around {tree.root} ignores it.")
    return checkout
