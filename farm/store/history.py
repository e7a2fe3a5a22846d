"""How long each step took and how much memory it needed, kept across builds and edits."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from statistics import fmean
from typing import Literal, NamedTuple

from pydantic import BaseModel

from farm.action import Result, digest_of
from farm.journal import Text
from farm.store.caches import Caches
from farm.store.documents import Documents

# A history remembers the last builds of so many users.
MAX_USERS = 8


class PastRun(NamedTuple):
    seconds: float
    memory: int
    action: str
    opened_watched: bool


class PastKeys(NamedTuple):
    """The tiling keys of a run. `TilingKeyCounts` describes the fields."""

    total: int
    front_end_seconds: float
    longest_seconds: float


class Duration(NamedTuple):
    # In seconds: on one slot, and with any number of slots.
    work: float
    wall: float


def mean_duration(durations: Sequence[Duration]) -> Duration:
    return Duration(*map(fmean, zip(*durations, strict=True)))


def seconds_on(slots: int, durations: Sequence[Duration]) -> float:
    """The larger of the work per slot and the longest step. Never 0, which says that no work is left."""
    work_per_slot = sum(one.work for one in durations) / slots
    return round(max(0.1, work_per_slot, *(one.wall for one in durations)), 1)


class TargetHistory(BaseModel):
    """The last successful run of each of a target's steps, by name."""

    version: Literal[1] = 1
    runs: dict[str, PastRun] = {}
    keys: dict[str, PastKeys] = {}
    # The names in a bucket: of the pack with each run's action, and of the pack with this history.
    packs: dict[str, str] = {}
    own_pack: str = ""
    # By user, the latest last: the action that each step had in that user's last build.
    actions_by_user: dict[Text, dict[str, str]] = {}

    def user_of(self, step: str) -> str:
        """Whose build had the step's last run. Releases before 0.3 did not note that."""
        action = self.runs[step].action
        return next((user for user, own in self.actions_by_user.items() if own.get(step) == action), "")

    def note_user(self, user: str, step: str, action: str) -> bool:
        """Returns whether that is news."""
        if self.actions_by_user.get(user, {}).get(step) == action:
            return False
        # A new table, since another thread may be reading this one.
        others = dict(self.actions_by_user)
        own = others.pop(user, {})
        own[step] = action
        self.actions_by_user = dict([*others.items(), (user, own)][-MAX_USERS:])
        return True

    def take_other_users(self, newer: "TargetHistory", user: str) -> None:
        others = [item for item in newer.actions_by_user.items() if item[0] != user]
        own = [item for item in self.actions_by_user.items() if item[0] == user]
        self.actions_by_user = dict([*others, *own][-MAX_USERS:])

    @property
    def longest(self) -> float:
        return max((run.seconds for run in self.runs.values()), default=0)

    def duration(self, step: str, mode: str, *, keys_are_cached: bool = False) -> Duration:
        """Of a step that has run. `mode` is the setting `tiling_keys`."""
        seconds, keys = self.runs[step].seconds, self.keys.get(step)
        if keys is None or mode == "serial":
            return Duration(seconds, seconds)
        if keys_are_cached and mode == "farm":
            return Duration(keys.front_end_seconds, keys.front_end_seconds)
        return Duration(seconds, keys.front_end_seconds + keys.longest_seconds)

    def typical_duration(self, mode: str) -> Duration | None:
        return mean_duration([self.duration(step, mode) for step in self.runs]) if self.runs else None


class History:
    def __init__(self, caches: Caches, *, simulated: bool = False, user: str = "") -> None:
        self.user = user
        self._store, self._documents = caches.own, Documents(caches)
        # The simulator's times and memory say nothing of the real compiler's, so they are kept apart.
        self._prefix = ("simulated",) if simulated else ()
        self._targets: dict[tuple[str, str], TargetHistory] = {}
        self._changed: set[tuple[str, str]] = set()

    def load(self, targets: Iterable[tuple[str, str]]) -> None:
        """Fetches the histories of several (scope, name) pairs at once."""
        keys = {target: self._key(target) for target in targets if target not in self._targets}
        packs = {key: self.pack_of(scope) for (scope, _), key in keys.items()}
        found = self._documents.load(TargetHistory, "history", packs)
        for target, key in keys.items():
            self._targets.setdefault(target, found.get(key) or TargetHistory())

    def of(self, scope: str, target: str) -> TargetHistory:
        if (scope, target) not in self._targets:
            self.load([(scope, target)])
        return self._targets[scope, target]

    def note(self, scope: str, target: str, step: str, result: Result, pack: str = "") -> None:
        history, counts = self.of(scope, target), result.tiling_keys
        run = PastRun(result.seconds, result.memory, result.action, result.opened_watched)
        if history.runs.get(step) != run or (pack and history.packs.get(step) != pack):
            history.runs[step], history.own_pack = run, self.pack_of(scope)
            history.packs |= {step: pack} if pack else {}
            history.keys.pop(step, None)
            if counts:
                history.keys[step] = PastKeys(counts.total, counts.front_end_seconds, counts.longest_seconds)
            self._changed.add((scope, target))
        if self.user and history.note_user(self.user, step, result.action):
            self._changed.add((scope, target))

    def save_later(self) -> Callable[[], None]:
        """Returns the call that saves what has changed so far. Any thread may make that call."""
        changed, self._changed = self._changed, set()
        values = {self._key(target): self._targets[target].model_dump_json().encode() for target in changed}
        return partial(self._save, values)

    def _save(self, values: dict[str, bytes]) -> None:
        """Other users may have built since these histories were loaded."""
        for key, stored in zip(
            list(values), self._store.load_models(TargetHistory, "history", list(values)), strict=True
        ):
            if stored and stored.actions_by_user.keys() - {self.user}:
                history = TargetHistory.model_validate_json(values[key])
                history.take_other_users(stored, self.user)
                values[key] = history.model_dump_json().encode()
        self._store.save("history", values)

    def pack_of(self, scope: str) -> str:
        return self._key((scope,))

    def packed(self, targets: Iterable[tuple[str, str]]) -> dict[str, dict[str, bytes]]:
        """The entries of these targets, by the names of their packs."""
        packs: dict[str, dict[str, bytes]] = defaultdict(dict)
        for target in targets:
            if (history := self._targets.get(target)) and history.runs:
                packs[self.pack_of(target[0])][self._key(target)] = history.model_dump_json().encode()
        return packs

    def _key(self, target: tuple[str, ...]) -> str:
        return digest_of("\0".join((*target, *self._prefix)).encode(errors="surrogateescape"))
