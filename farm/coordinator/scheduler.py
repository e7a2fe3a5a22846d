"""Moves steps along: from the graph, past the cache, to the board, and back as results.

A step's states, with the exit code that each gives the build:

state      from              when                                                moved by            exit
---------  ----------------  --------------------------------------------------  ------------------  ----
waiting    (new)             its target is added                                 Graph.add
waiting    running           a worker hands it back, retries it or is lost       _apply_event
waiting    any               Redis or the store has lost what it needs or made   Graph.again
running    waiting           a worker begins it                                  _apply_event
cached     waiting, running  the cache has its result, here or on the worker     _start, _conclude   0
built      running           a worker reports a result                           _conclude           0
failed     waiting           its action cannot be made from the user's input     _action_of          1
failed     running           its source is at fault, or its target refuses it    _conclude           1
timed_out  running           it reaches its time limit                           _conclude           1
error      running           the farm is at fault, and no attempt is left        _conclude           3
error      waiting           no worker can take it                               _drop_unplaceable   3
skipped    waiting           the same, and it is optional                        _drop_unplaceable   0
skipped    waiting           the steps that it waits for were skipped            Graph.take_ready    0
not_run    waiting           a step that it waits for did not succeed            Graph.take_ready    (*)
not_run    waiting           the build is halted, and it is not auxiliary        _apply_event        (*)
not_run    waiting, running  it has failed, and its target excuses it            _fail               (*)
not_run    waiting, running  the build has ended                                 Recorder.conclude   (*)

(*) That of the cause. With no cause it is 3, or 0 if the producer stopped the build.

`Journal.conclude` decides among several codes. A nightly's local steps get their states from the nightly.
"""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Sequence

from farm.action import Action, Result
from farm.board.messages import PROTOCOL, Event, Fault, Outcome, WorkerInfo
from farm.coordinator.dispatch import Dispatcher, Uploads
from farm.coordinator.estimates import Estimates
from farm.coordinator.graph import Graph, Step, Target
from farm.coordinator.miss_reasons import Miss, MissReasons
from farm.coordinator.placement import Shortage
from farm.coordinator.recorder import Recorder
from farm.coordinator.session import BoardUpdate
from farm.errors import FarmError, InputError
from farm.journal import StepRecord, StepState
from farm.services import Services
from farm.store.history import History
from farm.store.snapshot import Snapshot
from farm.store.store import MissingBlob

# Few enough that the first compiles start while later steps are still being looked up.
STEPS_PER_BATCH = 256
# Of one core.
ESTIMATING_SHARE = 0.01
MAX_REPEATS = 8
_OWN_FAULTS: dict[Fault | None, StepState] = {
    "source": "failed",
    "unexplained": "failed",
    "timeout": "timed_out",
}


class Scheduler:
    def __init__(
        self,
        services: Services,
        recorder: Recorder,
        snapshot: Snapshot,
        history: History,
        on_update: Callable[[BoardUpdate], None],
    ) -> None:
        self.graph = Graph(recorder)
        self._services, self._recorder, self._history = services, recorder, history
        self._settings, self._store = services.settings, services.store
        self._uploads = Uploads(snapshot, self._store)
        self._estimates = Estimates(history, self._settings.default_memory)
        self._miss_reasons = MissReasons(snapshot, self._store)
        self._dispatcher = Dispatcher(services, recorder.build.id, self._uploads, self._estimates, on_update)
        self._shortage = Shortage(
            services, self._dispatcher.placement, self._dispatcher.withdraw, recorder.say
        )
        self._halted = False
        self._next_estimating = 0.0
        self._repeats: Counter[Step | Target] = Counter()

    def advance(self) -> None:
        """Does all that can be done until the board or the producer says more."""
        while True:
            ready = self.graph.take_ready()
            for start in range(0, len(ready), STEPS_PER_BATCH):
                self._start(ready[start : start + STEPS_PER_BATCH])
            complete = self.graph.complete_targets()
            for target in complete:
                self._settle(target)
            if not (complete or self.graph.has_ready):
                return

    def apply(self, update: BoardUpdate) -> None:
        if update.session is not self._dispatcher.session:
            return
        if update.error:
            raise update.error
        for event in update.events:
            self._apply_event(event)
        if update.workers is not None:
            self._dispatcher.placement.observe(update.workers)
            self._warn_of_other_protocols(update.workers)
            self._drop_unplaceable()
        if update.forgotten:
            self._post_again()

    @property
    def has_used_board(self) -> bool:
        return self._dispatcher.session is not None

    def leave_board(self) -> None:
        if session := self._dispatcher.session:
            # The board drops a silent build anyway, so a failure here loses nothing.
            with contextlib.suppress(FarmError):
                session.close()

    def update_estimates(self) -> None:
        """Its cost grows with the waiting steps, so a very large build does it less often."""
        if time.monotonic() < self._next_estimating:
            return
        start = time.thread_time()
        self._dispatcher.revise()
        slots = sum(worker.slots for worker in self._dispatcher.placement.workers if not worker.paused)
        self._recorder.build.seconds_left = self._estimates.seconds_left(self._dispatcher.steps, slots)
        self._next_estimating = time.monotonic() + (time.thread_time() - start) / ESTIMATING_SHARE

    def give_up_on_the_rest(self) -> None:
        for target in self.graph.open_targets:
            if target.is_ready():
                self._recorder.settle(target.name, target.scope, target.give_up())

    def _start(self, steps: Sequence[Step]) -> None:
        work = [(step, action) for step in steps if (action := self._action_of(step))]
        # An action with a fingerprint has its key completed, and looked up, on the worker.
        cacheable = {step: action for step, action in work if step.cache == "use" and not action.fingerprint}
        results = dict(zip(cacheable, self._store.look_up(list(cacheable.values())), strict=True))
        misses = []
        for step, action in work:
            if result := results.get(step):
                self._succeed(step, "cached", result)
            elif self._halted and not step.needs.is_auxiliary:
                self.graph.finish(step, "not_run")
            else:
                step.record.action = action.key
                step.record.reason, step.keys_are_cached = self._miss(step, action)
                misses.append((step, action))
        if misses:
            self._dispatcher.post(misses)

    def _action_of(self, step: Step) -> Action | None:
        try:
            return step.action()
        except InputError as error:
            self._fail(step, "failed", str(error))
            return None

    def _miss(self, step: Step, action: Action) -> Miss:
        if step.cache != "use" or step.needs.is_auxiliary:
            return Miss("" if step.cache == "use" else "the cache was not used")
        last = self._estimates.last_run(step)
        if action.fingerprint and last and last.action == action.key:
            return Miss("its fingerprint changed")
        return self._miss_reasons.miss(action, last, step.target.name_input)

    def _apply_event(self, event: Event) -> None:
        if event.what == "halted":
            self._halted = True
        elif event.outcome:
            for step in self._dispatcher.forget(event.ticket):
                step.record.attempts, step.record.worker = event.attempts, event.worker
                self._conclude(step, event.outcome)
        for step in self._dispatcher.steps_of(event.ticket):
            record = step.record
            record.tiling_keys = event.tiling_keys
            if event.what == "started":
                record.worker, record.slot, record.started = event.worker, event.slot, event.received
            elif event.what == "requeued":
                record.attempts = event.attempts
            self._recorder.set_state(record, "waiting" if event.what == "requeued" else "running")
        if self._halted and event.what in ("halted", "requeued"):
            for step in self._dispatcher.forget_where(_will_not_start):
                self.graph.finish(step, "not_run")

    def _conclude(self, step: Step, outcome: Outcome) -> None:
        record, localise = step.record, step.target.localise
        record.tiling_keys, record.slot_uses = outcome.tiling_keys, outcome.slot_uses
        record.seconds, step.exit_status = outcome.seconds, outcome.exit_status
        if outcome.result:
            self._succeed(step, "cached" if outcome.reused else "built", outcome.result)
        elif outcome.fault == "missing" and self._may_repeat(step):
            self._uploads.recheck()
            self.graph.again([*self._with_lost_files(step.after), step])
        else:
            record.memory, record.log = outcome.memory, outcome.log
            record.diagnostics = localise(outcome.diagnostics)
            self._fail(step, _state_after(outcome), localise(_describe_failure(record, outcome)))

    def _succeed(self, step: Step, state: StepState, result: Result) -> None:
        record = step.record
        record.action, record.log, record.worker = result.action, result.log, result.worker
        record.memory = result.memory
        if problem := step.target.check_result(result):
            self._fail(step, "failed", problem)
            return
        if state == "cached":
            record.reason, record.started, record.seconds = "", None, result.seconds
        if not step.needs.is_auxiliary:
            self._history.note(step.target.history_scope, step.target.name, step.name, result)
        self.graph.finish(step, state, result)

    def _fail(self, step: Step, state: StepState, message: str) -> None:
        if excuse := step.target.excuse(step):
            step.record.message = excuse
            self.graph.finish(step, "not_run")
            return
        step.record.message = message
        self.graph.finish(step, state)
        if not self._settings.keep_going and not self._halted:
            if session := self._dispatcher.session:
                session.board.halt(session.name)
            else:
                self._halted = True

    def _settle(self, target: Target) -> None:
        try:
            whole = all(step.result for step in target.steps)
            delivery = target.deliver() if whole else target.give_up()
        except MissingBlob:
            if not self._may_repeat(target):
                raise
            self._uploads.recheck()
            lost = set(self._with_lost_files(target.steps) or target.steps[:1])
            # A step need not make the same bytes twice, so what was made from the lost ones is redone too.
            self.graph.again([step for step in target.steps if not lost.isdisjoint([step, *step.after])])
            return
        self.graph.settle(target)
        self._recorder.settle(target.name, target.scope, delivery)

    def _with_lost_files(self, steps: Sequence[Step]) -> list[Step]:
        lost = self._store.unreadable(blob for step in steps if step.result for blob in step.result.blobs)
        return [step for step in steps if step.result and not lost.isdisjoint(step.result.blobs)]

    def _may_repeat(self, what: Step | Target) -> bool:
        self._repeats[what] += 1
        return self._repeats[what] <= MAX_REPEATS

    def _post_again(self) -> None:
        self._recorder.say("Redis has lost this build's place in the queue. Posting its work again.")
        steps, old = self._dispatcher.start_over()
        self.graph.again(steps)
        self.advance()
        if old:
            old.close()

    def _warn_of_other_protocols(self, workers: Sequence[WorkerInfo]) -> None:
        for worker in workers:
            if worker.protocol != PROTOCOL:
                self._recorder.warn(f"The worker {worker.name} gets no work: it {worker.paused}.")

    def _drop_unplaceable(self) -> None:
        for step, message in self._shortage.withdraw_unplaceable(self._dispatcher.steps):
            if step.optional:
                step.record.message = message
                self.graph.finish(step, "skipped")
            else:
                self._fail(step, "error", message)


def _will_not_start(step: Step) -> bool:
    return step.record.state == "waiting" and not step.needs.is_auxiliary


def _state_after(outcome: Outcome) -> StepState:
    return _OWN_FAULTS.get(outcome.fault, "error")


def _describe_failure(record: StepRecord, outcome: Outcome) -> str:
    attempts = record.attempts
    if outcome.fault == "lost":
        hosts = ", ".join(attempt.worker for attempt in attempts if attempt.fault == "lost")
        return f"lost its lease three times in a row, on {hosts}. It may be bringing those hosts down."
    if outcome.fault == "missing":
        return f"{record.worker} cannot find its inputs. Give workers and submitters the same FARM_STORE."
    message = outcome.message
    if outcome.fault not in _OWN_FAULTS or attempts:
        message = f"on {record.worker}, {message}"
    if outcome.fault == "damaged":
        message += ". Check whether the step writes to it, or something cleans the scratch folder."
    return "; then ".join([*(f"on {attempt.worker}, {attempt.message}" for attempt in attempts), message])
