"""Looks up results and uploads inputs, in a build's store thread."""

from collections.abc import Callable, Iterable, Sequence

from farm.action import Action, Inputs
from farm.coordinator.graph import Step
from farm.coordinator.miss_reasons import Miss, MissReasons
from farm.services import Services
from farm.store.caches import Caches, Hit
from farm.store.evictions import subject_of
from farm.store.history import History, PastRun, TargetHistory
from farm.store.pins import Pin
from farm.store.reader import Query
from farm.store.snapshot import Snapshot
from farm.system.retrying import tolerating
from farm.system.throttle import CpuThrottle
from farm.upkeep import make_room

LARGE_UPLOAD_BYTES = 1 << 20
# While running builds need all that a full store has, sweeping it again frees nothing.
MAKING_ROOM_SHARE, MAKING_ROOM_SECONDS = 0.05, 0.5


class Uploads:
    """Sends actions and their inputs from the snapshot to the store, each once."""

    def __init__(self, snapshot: Snapshot, services: Services, pin: Pin, warn: Callable[[str], None]) -> None:
        self._snapshot, self._services, self._warn = snapshot, services, warn
        self._store, self._tier = services.carrier, services.tier
        self._pin = pin
        self._sent: set[str] = set()
        self._making_room = CpuThrottle(MAKING_ROOM_SHARE, MAKING_ROOM_SECONDS)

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
        lacking = self._store.missing(wanted - self._sent)
        own = [digest for digest in lacking if digest in self._snapshot]
        self.make_room(sum(map(self._snapshot.size, own)))
        self._store.save_each("blobs", ((digest, self._snapshot.content(digest)) for digest in own))
        # What the snapshot lacks is an earlier step's output. If that is gone too, the worker will say so.
        if self._store is not self._tier:
            self._store.copy_from(self._tier, "blobs", list(lacking.difference(own)))
        self._sent |= wanted

    def make_room(self, incoming: int = 0) -> None:
        if incoming > LARGE_UPLOAD_BYTES or self._making_room.is_due:
            with self._making_room.running(), tolerating("No room was made in the store", self._warn):
                make_room(self._services, incoming)


class Lookup:
    """Finds results, or says why there are none. It reads only those fields of a step that never change."""

    def __init__(self, caches: Caches, snapshot: Snapshot, history: History) -> None:
        self._caches, self._history = caches, history
        self._reasons = MissReasons(snapshot, caches, history.user)
        self._replaced: set[str] = set()

    def look_up(self, work: Sequence[tuple[Step, Action]]) -> list[Hit | Miss]:
        self._history.load({(step.target.history_scope, step.target.name) for step, _ in work})
        self._evict([action for step, action in work if step.cache == "refresh"])
        evictions = self._caches.evictions.current()
        # An action with a fingerprint has its key completed, and looked up, on the worker.
        queries = {
            step: Query.of(one, evictions)
            for step, one in work
            if step.cache == "use" and not one.fingerprint
        }
        opened = [not (last := self._last_run(step)) or last.opened_watched for step in queries]
        hits = dict(
            zip(queries, self._caches.look_up(list(queries.values()), likely_opened=opened), strict=True)
        )
        explained = (step for step, _ in work if step.cache == "use" and not step.needs.is_auxiliary)
        self._reasons.load((self._past(step), step.name) for step in explained if not hits.get(step))
        return [hits.get(step) or self._miss(step, action) for step, action in work]

    def _evict(self, actions: Sequence[Action]) -> None:
        """At once, so that old results are gone however the build ends. A second mark would void the new."""
        if new := set(map(subject_of, actions)) - self._replaced:
            self._replaced |= new
            # They may be from a clock that is ahead.
            old = filter(None, self._caches.look_up(list(map(Query.of, actions)), copy=False))
            with self._caches.sources.tolerating("The old results were not evicted"):
                self._caches.evictions.add(new, max((hit.result.made_at for hit in old), default=0))

    def _miss(self, step: Step, action: Action) -> Miss:
        if step.cache != "use" or step.needs.is_auxiliary:
            return Miss("" if step.cache == "use" else "the cache was not used")
        last = self._last_run(step)
        if action.fingerprint and last and last.action == action.key:
            return Miss("its fingerprint changed")
        return self._reasons.miss(action, self._past(step), step.name, step.target.name_input)

    def _last_run(self, step: Step) -> PastRun | None:
        return self._past(step).runs.get(step.name)

    def _past(self, step: Step) -> TargetHistory:
        return self._history.of(step.target.history_scope, step.target.name)
