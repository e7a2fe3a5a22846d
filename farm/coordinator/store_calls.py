"""Looks up results and uploads inputs, in a build's store thread."""

from collections.abc import Iterable, Sequence
from functools import cached_property

from farm.action import Action, Inputs
from farm.coordinator.graph import Step
from farm.coordinator.miss_reasons import Miss, MissReasons
from farm.store.caches import Caches, Hit
from farm.store.history import History, PastRun
from farm.store.pins import Pin
from farm.store.snapshot import Snapshot
from farm.store.store import Store
from farm.store.tiling_keys import StoredKeys


class Uploads:
    """Sends actions and their inputs from the snapshot to the store, each once."""

    def __init__(self, snapshot: Snapshot, store: Store, pin: Pin) -> None:
        self._snapshot = snapshot
        self._store = store
        self._pin = pin
        self._sent: set[str] = set()

    def recheck(self) -> None:
        """The store has lost something, so all is checked again."""
        self._sent.clear()

    def send(self, actions: Iterable[Action]) -> None:
        wanted: set[str] = set()
        for action in actions:
            wanted.update([self._snapshot.add(action.encode()), *action.watched.values()])
            if action.inputs not in wanted and action.inputs not in self._sent:
                inputs = Inputs.model_validate_json(self._snapshot.read(action.inputs))
                wanted.update([action.inputs, *(file.digest for file in inputs.files.values())])
        self._pin.add(wanted)
        # What the snapshot lacks is an earlier step's output. If that is gone too, the worker will say so.
        lacking = filter(self._snapshot.__contains__, self._store.missing(wanted - self._sent))
        self._store.save_each("blobs", ((digest, self._snapshot.content(digest)) for digest in lacking))
        self._sent |= wanted


class Lookup:
    """Finds results, or says why there are none. It reads only those fields of a step that never change."""

    def __init__(self, caches: Caches, snapshot: Snapshot, history: History) -> None:
        self._caches, self._history = caches, history
        self._reasons = MissReasons(snapshot, caches)

    def look_up(self, work: Sequence[tuple[Step, Action]]) -> list[Hit | Miss]:
        # An action with a fingerprint has its key completed, and looked up, on the worker.
        cacheable = {step: action for step, action in work if step.cache == "use" and not action.fingerprint}
        hits = dict(zip(cacheable, self._caches.look_up(list(cacheable.values())), strict=True))
        # A key from before could bring back the very kernel that is being replaced.
        if replaced := [
            action for step, action in work if step.cache == "refresh" and action.kind == "compile"
        ]:
            self._old_keys.remove_those_of(replaced)
        self._history.load({(step.target.history_scope, step.target.name) for step, _ in work})
        self._reasons.load(self._last_run(step) for step, _ in work if not hits.get(step))
        return [hits.get(step) or self._miss(step, action) for step, action in work]

    @cached_property
    def _old_keys(self) -> StoredKeys:
        return StoredKeys(self._caches.own)

    def _miss(self, step: Step, action: Action) -> Miss:
        if step.cache != "use" or step.needs.is_auxiliary:
            return Miss("" if step.cache == "use" else "the cache was not used")
        last = self._last_run(step)
        if action.fingerprint and last and last.action == action.key:
            return Miss("its fingerprint changed")
        return self._reasons.miss(action, last, step.target.name_input)

    def _last_run(self, step: Step) -> PastRun | None:
        return self._history.of(step.target.history_scope, step.target.name).runs.get(step.name)
