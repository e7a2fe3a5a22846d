"""Says why the cache has no result for an action, by comparing it with that of the user's last build."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from farm.action import SANDBOX, Action, Inputs
from farm.store.caches import Caches
from farm.store.documents import Documents
from farm.store.history import TargetHistory
from farm.store.snapshot import Snapshot

MAX_REASONS = 4
REMOVED = "its last result was removed from the cache"


class Miss(NamedTuple):
    reason: str
    # Nothing differs but the watched inputs, which a kernel's tiling keys do not read.
    only_watched: bool = False
    # The changes that `reason` only counts.
    rest: tuple[str, ...] = ()


class MissReasons:
    def __init__(self, snapshot: Snapshot, caches: Caches, user: str) -> None:
        self._snapshot, self._user = snapshot, user
        self._documents = Documents(caches)
        self._last_actions: dict[str, Action] = {}
        self._input_changes = lru_cache(maxsize=64)(self._compare_inputs)

    def load(self, steps: Iterable[tuple[TargetHistory, str]]) -> None:
        """Fetches at once what the next calls of `miss` need, for the steps of these names."""
        packs = {}
        for past, name in steps:
            for action in self._earlier_actions(past, name):
                packs[action] = past.packs.get(name, "") if action == past.runs[name].action else ""
        self._last_actions = self._documents.load(Action, "blobs", packs)

    def miss(self, action: Action, past: TargetHistory, step: str, name_input: Callable[[str], str]) -> Miss:
        if not (earlier := self._earlier_actions(past, step)):
            return Miss("not built before")
        for key, user in earlier.items():
            before = self._last_actions.get(key)
            if before and (inputs := self._input_changes(before.inputs, action.inputs)) is not None:
                miss = _compare(before, action, inputs, past.runs[step].opened_watched, name_input)
                whose = f" (compared with a build of {user})" if user not in ("", self._user) else ""
                return miss._replace(reason=miss.reason + whose) if miss.reason else Miss(REMOVED)
        return Miss(REMOVED)

    def _earlier_actions(self, past: TargetHistory, step: str) -> dict[str, str]:
        """Each with its user. The user's own comes first, since another's differs by that user's edits."""
        if step not in past.runs:
            return {}
        own = past.actions_by_user.get(self._user, {}).get(step)
        found = {own: self._user} if own else {}
        found.setdefault(past.runs[step].action, past.user_of(step))
        return found

    def _compare_inputs(self, before: str, after: str) -> list[tuple[str, str]] | None:
        if before == after:
            return []
        if not (old := self._documents.load(Inputs, "blobs", {before: before}).get(before)):
            return None
        new = Inputs.model_validate_json(self._snapshot.read(after))
        folders = _changes(dict.fromkeys(old.folders), dict.fromkeys(new.folders))
        return _changes(old.files, new.files) or folders


def _compare(
    before: Action,
    after: Action,
    inputs: list[tuple[str, str]],
    opens_watched: bool,
    name_input: Callable[[str], str],
) -> Miss:
    files = [*inputs, *_changes(before.texts, after.texts)]
    if opens_watched or before.watched.keys() != after.watched.keys():
        files += _changes(before.watched, after.watched)
    reasons = [*_settings_changes(before, after), *(f"{name_input(path)} {how}" for path, how in files)]
    only_watched = bool(files) and before.model_copy(update={"watched": after.watched}) == after
    reasons = list(dict.fromkeys(reasons))
    return Miss(_listed(reasons), only_watched, tuple(reasons[MAX_REASONS:]))


def _changes(before: Mapping[str, object], after: Mapping[str, object]) -> list[tuple[str, str]]:
    changed = [(name, "changed") for name in after if name in before and before[name] != after[name]]
    added = [(name, "added") for name in after if name not in before]
    return changed + added + [(name, "removed") for name in before if name not in after]


def _settings_changes(before: Action, after: Action) -> Iterator[str]:
    if before.toolkit != after.toolkit:
        ids = [before.toolkit or "none", after.toolkit or "none"]
        versions = [toolkit.rpartition("-")[0] or toolkit for toolkit in ids]
        yield "toolkit {} -> {}".format(*(ids if versions[0] == versions[1] else versions))
    if before.args != after.args:
        old, new = ([a for a in one if a not in other] for one, other in _both_ways(before.args, after.args))
        change = f"{' '.join(old) or '(none)'} -> {' '.join(new) or '(none)'}" if old or new else "reordered"
        yield f"arguments {change}".replace(f"{SANDBOX}/", "")
    yield from (f"${name} {how}" for name, how in _changes(before.env, after.env))
    yield from (f"{name} {how}" for name, how in _changes(before.notes, after.notes))
    for part in ("cwd", "outputs", "fingerprint"):
        if getattr(before, part) != getattr(after, part):
            yield f"{part} changed"


def _both_ways(one: Sequence[str], other: Sequence[str]) -> list[tuple[Sequence[str], Sequence[str]]]:
    return [(one, other), (other, one)]


def _listed(reasons: list[str]) -> str:
    more = len(reasons) - MAX_REASONS
    return ", ".join(reasons[:MAX_REASONS]) + (f", and {more} more" if more > 0 else "")
