"""Moves steps along: from the graph, past the cache, to the board, and back as results.

A step's states, with the exit code that each gives the build:

state      from              when                                                moved by            exit
---------  ----------------  --------------------------------------------------  ------------------  ----
waiting    (new)             its target is added                                 Graph.add
waiting    running           a worker hands it back, retries it or is lost       _apply_event
waiting    any               Redis or the store has lost what it needs or made   Graph.again
waiting    any               a step before it was redone, and made other files   Graph.finish
running    waiting           a worker begins it                                  _apply_event
running    waiting           it is the coordinator's own, and its turn has come  _start_local
cached     waiting, running  the cache has its result, here or on the worker     _succeed            0
built      running           a worker reports a result                           _conclude           0
failed     waiting           its action cannot be made from the user's input     _action_of          1
failed     running           its source is at fault, or its target refuses it    _conclude           1
timed_out  running           it reaches its time limit                           _conclude           1
error      running           the farm is at fault, and no attempt is left        _conclude           3
error      waiting           no worker can take it                               _end_unplaceable    3
skipped    waiting           the same, and it is optional                        _end_unplaceable    0
skipped    waiting           the steps that it waits for were skipped            Graph.take_ready    0
not_run    waiting           a step that it waits for did not succeed            Graph.take_ready    (*)
not_run    waiting           the build is halted, and it does not outlast that   _apply_event        (*)
not_run    waiting, running  it has failed, and its target excuses it            _fail               (*)
not_run    any unsuccessful  its producer no longer wants it                     drop                0
not_run    waiting, running  the build has ended                                 Recorder.conclude   (*)

(*) That of the cause. With no cause it is 3, or 0 if the producer stopped the build.

`Journal.conclude` decides among several codes. A step of the coordinator's own ends as its work says.
"""

import contextlib
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Set
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from farm.action import Action, File, Result
from farm.board.messages import (
    DRAINED,
    POSSIBLE_HOST_FAULTS,
    PROTOCOL,
    Demand,
    Event,
    Fault,
    Outcome,
    WorkerInfo,
)
from farm.coordinator.bucket_uploads import BucketUploads
from farm.coordinator.dispatch import Dispatcher
from farm.coordinator.estimates import Estimates
from farm.coordinator.graph import Graph, LocalOutcome, Step, Target
from farm.coordinator.miss_reasons import Miss
from farm.coordinator.placement import Shortage
from farm.coordinator.recorder import Recorder
from farm.coordinator.session import BoardUpdate, Session
from farm.coordinator.slot_count import SlotCount
from farm.coordinator.store_calls import Lookup, Uploads
from farm.coordinator.time_left import seconds_left, work_left
from farm.coordinator.totals import Totals
from farm.coordinator.wait_reasons import WaitReasons, wait_for_redis
from farm.errors import EVICTION_FIX, FarmError, InputError
from farm.journal import UNFINISHED, UNSUCCESSFUL, Delivery, StepRecord, StepState, without_key_note
from farm.services import Services
from farm.settings import kind_of
from farm.store.caches import Hit
from farm.store.history import History
from farm.store.packs import pack_of
from farm.store.pins import Pin
from farm.store.reader import MissingBlob
from farm.store.snapshot import Snapshot
from farm.system.retrying import tolerating
from farm.system.threads import WorkThread, briefly
from farm.system.throttle import CpuThrottle

if TYPE_CHECKING:
    from farm.board.board import Board

# Few enough that the first compiles start while later steps are still being looked up.
STEPS_PER_BATCH = 256
# The share of one core that re-ranking and estimating may use.
ESTIMATING_SHARE = 0.01
MAX_REPEATS = 8
LOCAL_WORKER = "coordinator"
# When a build ends early, a delivery that is under way gets this long to be recorded.
LAST_DELIVERY_SECONDS = 1
LOST_FILES = "the store had lost files"
Answer = TypeVar("Answer")
_OWN_FAULTS: dict[Fault | None, StepState] = {
    "source": "failed",
    "header": "failed",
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
        pin: Pin,
        bucket: BucketUploads | None,
        totals: Totals,
        send: Callable[[Callable[[], None]], None],
    ) -> None:
        """`send` has the build's loop make a call. All that can take long runs in other threads."""
        self.graph = Graph(recorder, self._take_back)
        self.store_thread, self._publishing = WorkThread("store", send), WorkThread("publishing", send)
        self._send = send
        # The steps that the store thread is looking up or uploading for.
        self._batch: dict[Step, Action] = {}
        # The coordinator's own steps that are running, and those of them that must then start again.
        self._local_threads: dict[Step, WorkThread] = {}
        self._outdated_local: set[Step] = set()
        self._old_sessions: list[Session] = []
        self._is_over = False
        self._services, self._recorder, self._history = services, recorder, history
        self._settings, self._store = services.settings, services.store
        self._pin, self._bucket, self._totals = pin, bucket, totals
        self._uploads = Uploads(snapshot, services, pin, services.caches.sources.warn)
        self._estimates = Estimates(history, self._settings.default_memory)
        self._lookup = Lookup(services.caches, snapshot, history)
        self._dispatcher = Dispatcher(
            services, recorder.build.id, self._estimates, lambda update: send(partial(self._apply, update))
        )
        placement, posted = self._dispatcher.placement, self._dispatcher.posted
        self._shortage = Shortage(services, placement, self._dispatcher.withdraw)
        self.wait_reasons = WaitReasons(services, recorder.build, posted, placement, self._estimates)
        self._other_builds: Sequence[Demand] = ()
        self._slots = SlotCount(recorder.build)
        self._long_reasons: set[Miss] = set()
        self._halted = False
        self._estimating = CpuThrottle(ESTIMATING_SHARE)
        self._repeats: Counter[Step | Target] = Counter()
        self._losses_in_a_row = 0

    def advance(self) -> None:
        """Starts all that can be started until another thread says more."""
        while True:
            if self.store_thread.is_idle:
                self._look_up(self.graph.take_ready(STEPS_PER_BATCH))
            for target in (complete := self.graph.complete_targets()):
                self._deliver(target)
            while step := self.graph.take_local(but=self._local_threads):
                self._start_local(step)
            if not (complete or (self.graph.has_ready and self.store_thread.is_idle)):
                break
        if self.store_thread.is_idle:
            self._close_old_sessions()

    def stop(self) -> None:
        """Stops the work threads. From now on it only records the deliveries that were made."""
        self._is_over = True
        for thread in (self.store_thread, *self._local_threads.values()):
            thread.close()
        self._publishing.close(LAST_DELIVERY_SECONDS)

    def drop(self, steps: Mapping[Step, str]) -> None:
        """Those that have not succeeded count as not run, each for its reason, and fail no build."""
        if self._is_over:
            return
        self._take_back(set(steps))
        # They share a ticket with a step that is still wanted.
        going_on = set(self._dispatcher.steps)
        for step, why in steps.items():
            self._recorder.dropped.add((record := step.record).number)
            if record.state in UNSUCCESSFUL:
                record.message = why
                self._recorder.set_state(record, "not_run")
            elif record.state in UNFINISHED and step not in going_on:
                record.message = why
                record.cut_off(time.time())
                self.graph.finish(step, "not_run")

    def _apply(self, update: BoardUpdate) -> None:
        if self._is_over or update.session is not self._dispatcher.session:
            return
        if update.error:
            raise update.error
        for event in update.events:
            self._apply_event(event)
        if update.workers is not None:
            self._dispatcher.placement.observe(update.workers)
            self._count_slots(update.workers)
            self._warn_of_idle_workers(update.workers)
            self._end_unplaceable()
            self._other_builds = update.others
            self._recorder.waits_on_board = self.wait_reasons.look(update.session.demand, update.others)
            update.session.wants_others = self.wait_reasons.wants_slots
        has_lost_steps = update.status == "idle" and update.posted == update.session.posted
        if update.status == "forgotten" or (has_lost_steps and self._dispatcher.steps):
            self._post_again(update.session)

    @property
    def has_added_to_store(self) -> bool:
        return self._dispatcher.session is not None or self._services.caches.has_copied

    def make_room(self) -> None:
        """For what the workers will save."""
        if self._dispatcher.session:
            self.store_thread.add(self._uploads.make_room)

    def leave_board(self) -> None:
        if session := self._dispatcher.session:
            briefly(lambda: self._take_last_look(session.board))
            self._old_sessions.append(session)
        # The board drops a silent build anyway, so a failure here loses nothing.
        with contextlib.suppress(FarmError):
            self._close_old_sessions()

    def update_estimates(self) -> None:
        """Its cost grows with the waiting steps, so a very large build does it less often."""
        if (session := self._dispatcher.session) and session.board.client.is_away:
            self._recorder.waits_on_board = [wait_for_redis(self._settings)]
            self._recorder.build.seconds_left = None
            return
        if not self._estimating.is_due:
            return
        with self._estimating.running():
            self._dispatcher.revise()
            build, steps = self._recorder.build, self._dispatcher.steps
            for step in self._estimates.overdue(step for step in steps if not step.record.overdue):
                step.record.overdue = True
                self._recorder.set_state(step.record, "running")
            build.overdue = sum(step.record.overdue for step in steps)
            if session:
                left, placement = self._estimates.left(steps), self._dispatcher.placement
                lacks_room = any(wait.lacks_room for wait in self._recorder.waits_on_board)
                build.seconds_left = seconds_left(
                    left, session.demand, self._other_builds, placement, lacks_room=lacks_room
                )
                trusted = (
                    {step: left[step] for step in left if not step.record.overdue} if build.overdue else left
                )
                own = (step for step in steps if step.record.ticket not in session.joined)
                session.demand = session.demand.model_copy(update={"work": work_left(own, trusted)})

    def save_running_logs(self) -> None:
        """For an embedded build, whose Redis goes with this process, even if that is killed."""
        if session := self._dispatcher.session:
            with tolerating("The logs of running steps were not saved", self._recorder.warn):
                self._services.journals.save_running_logs(
                    self._recorder.build, self._running_logs(session.board)
                )

    def give_up_on_the_rest(self) -> None:
        for target in self.graph.open_targets:
            if target.is_ready() and (publishing := target.give_up()):
                with contextlib.suppress(MissingBlob):
                    self._recorder.settle(target.name, target.scope, publishing(), target.record)

    def _look_up(self, steps: Sequence[Step]) -> None:
        self._batch = {step: action for step in steps if (action := self._action_of(step))}
        if work := list(self._batch.items()):
            self._ask_store(partial(self._lookup.look_up, work), partial(self._looked_up, work))

    def _looked_up(self, work: Sequence[tuple[Step, Action]], answers: Sequence[Hit | Miss]) -> None:
        for (step, action), answer in zip(work, answers, strict=True):
            self._pin.add([action.inputs])
            if step not in self._batch:
                continue
            if isinstance(answer, Hit):
                del self._batch[step]
                self._note_hit(step, action, answer)
            elif not self._drop_if_halted(step):
                self._note_miss(step, action, answer)
        if self._batch:
            # An embedded worker then starts while the inputs are sent.
            self._dispatcher.open_session()
            self._ask_store(partial(self._uploads.send, list(self._batch.values())), lambda _: self._post())

    def _post(self) -> None:
        for step in list(self._batch):
            if step in self._batch:
                self._drop_if_halted(step)
        work, self._batch = list(self._batch.items()), {}
        if work:
            self._slots.want({id(step.needs): step.needs for step, _ in work}.values())
            self._dispatcher.post(work)

    def _drop_if_halted(self, step: Step) -> bool:
        if is_dropped := self._halted and not step.needs.outlasts_a_halt:
            del self._batch[step]
            self.graph.finish(step, "not_run")
        return is_dropped

    def _ask_store(self, call: Callable[[], Answer], then: Callable[[Answer], None]) -> None:
        self.store_thread.add(call, lambda outcome: None if self._is_over else then(outcome.result()))

    def _take_back(self, steps: set[Step]) -> list[Step]:
        """Returns those of the steps that had been started. What comes of that start is ignored."""
        taken = [step for step in steps if self._batch.pop(step, None)]
        local = (steps & self._local_threads.keys()) - self._outdated_local
        self._outdated_local |= local
        return [*taken, *local, *self._dispatcher.take_off_board(steps)]

    def _start_local(self, step: Step) -> None:
        assert step.work
        record = step.record
        record.worker, record.started, record.log_file = LOCAL_WORKER, time.time(), step.log_file
        self._recorder.set_state(record, "running")
        self._local_threads[step] = thread = WorkThread("local step", self._send)
        thread.add(step.work, partial(self._local_step_ended, step))

    def _local_step_ended(self, step: Step, ended: Future[LocalOutcome]) -> None:
        self._local_threads.pop(step).close()
        if self._is_over or step in self._outdated_local:
            self._outdated_local.discard(step)
            return
        record, outcome = step.record, ended.result()
        record.seconds, record.log = record.seconds_until(time.time()), outcome.log
        record.message, record.diagnostics = outcome.message, outcome.diagnostics
        if outcome.state in ("skipped", "not_run"):
            record.worker, record.started, record.seconds, record.log_file = "", None, 0, ""
        self._pin.add(filter(None, [outcome.log]))
        self.graph.finish(step, outcome.state, outputs=outcome.outputs)

    def _action_of(self, step: Step) -> Action | None:
        try:
            return step.action()
        except InputError as error:
            self._fail(step, "failed", str(error))
            return None

    def _note_hit(self, step: Step, action: Action, hit: Hit) -> None:
        step.record.cache_from = hit.source
        if self._services.caches.sources.have_packs:
            step.record.pack = sys.intern(pack_of(action, opened_watched=hit.result.opened_watched))
        if self._bucket:
            self._bucket.note_result(step, step.record.pack, hit.key, hit.result, action.inputs)
        self._succeed(step, "cached", hit.result)

    def _note_miss(self, step: Step, action: Action, miss: Miss) -> None:
        if self._bucket:
            self._bucket.note_sent(step, action)
        record, last = step.record, self._estimates.last_run(step)
        record.action, record.reason, step.keys_are_cached = action.key, miss.reason, miss.only_watched
        record.usual_seconds = last.seconds if last else 0
        if miss.rest and miss not in self._long_reasons:
            self._long_reasons.add(miss)
            record.rest_of_reason = list(miss.rest)

    def _apply_event(self, event: Event) -> None:
        if event.what == "halted":
            self._halted = True
        elif event.what == "said":
            for step in self._dispatcher.steps_of(event.ticket):
                self._recorder.say(f"{step.name}: on {event.worker}, {event.text}")
        elif event.outcome:
            self._losses_in_a_row = 0
            for place, step in enumerate(self._dispatcher.forget(event.ticket)):
                self._note_attempts(step, event)
                step.record.has_joined = bool(place) or event.outcome.build not in (
                    "",
                    self._recorder.build.id,
                )
                step.record.worker = event.worker
                self._conclude(step, event.outcome)
        for step in self._dispatcher.steps_of(event.ticket):
            record = step.record
            counts = event.progress.counts if event.progress else record.tiling_keys
            if event.what == "started" and not step.needs.is_auxiliary:
                self._totals.note_wait(event.received - step.progressed_at)
            if (
                event.what in ("started", "requeued")
                or record.tiling_keys != counts
                or not record.slots_in_use
            ):
                step.progressed_at, record.overdue = event.received, False
            record.tiling_keys = counts
            if event.progress:
                self._recorder.note_progress(record, event.progress, event.received)
            elif event.what == "started":
                record.worker, record.slot, record.started = event.worker, event.slot, event.received
            elif event.what == "requeued":
                self._note_attempts(step, event)
            self._recorder.set_state(record, "waiting" if event.what == "requeued" else "running")
            self._dispatcher.posted.put(step)
            if event.what == "held_up" and event.text:
                self._dispatcher.posted.held_up[step] = event
        if self._halted and event.what in ("halted", "requeued"):
            for step in self._dispatcher.forget_where(_will_not_start):
                self.graph.finish(step, "not_run")

    def _note_attempts(self, step: Step, event: Event) -> None:
        """The board lists all of a ticket's attempts, also those from before this build wanted it."""
        record, unheard = step.record, event.attempts[step.attempts_heard :]
        step.attempts_heard = len(event.attempts)
        ended = unheard.pop() if unheard and event.what == "requeued" else None
        record.attempts = [*record.attempts, *unheard]
        if ended:
            self._recorder.end_attempt(record, ended)
        elif event.what == "requeued":
            self._recorder.interrupt(record, "the worker handed it back")

    def _conclude(self, step: Step, outcome: Outcome) -> None:
        record, localise = step.record, step.target.localise
        if outcome.fault == "lost":
            record.cut_off(time.time())
        else:
            record.tiling_keys, record.slot_uses = outcome.tiling_keys, outcome.slot_uses
            record.seconds = outcome.seconds
        step.exit_status = outcome.exit_status
        record.leftovers = outcome.leftovers
        for warning in outcome.warnings:
            self._recorder.warn(warning)
        if outcome.not_isolated:
            self._recorder.build.not_isolated = self._recorder.build.not_isolated | {
                record.worker: outcome.not_isolated
            }
        if self._bucket:
            self._bucket.note_outcome(step, outcome.result, outcome.cached_as, outcome.key_pack)
        if outcome.result:
            record.cache_from = outcome.cache_from
            self._succeed(step, "cached" if outcome.reused else "built", outcome.result)
        elif outcome.fault == "missing" and self._may_repeat(step):
            pause = self._pause_before_repeat(step)
            self._find_lost(step.after, lambda lost: self.graph.again([*lost, step], LOST_FILES, pause))
        else:
            record.memory, record.log = outcome.memory, outcome.log
            self._pin.add(filter(None, [outcome.log]))
            record.diagnostics = localise(outcome.diagnostics)
            if outcome.fault in POSSIBLE_HOST_FAULTS and (
                advice := self._services.advice_on_variables(record.worker, outcome.withheld_variables)
            ):
                self._recorder.warn(advice)
            message = localise(_describe_failure(record, outcome))
            self._fail(step, _state_after(outcome), message, outcome.partial_outputs)

    def _succeed(self, step: Step, state: StepState, result: Result) -> None:
        record = step.record
        # Nothing asks which fields were given, and a large build keeps 500 bytes for that in each result.
        result.model_fields_set.clear()
        record.action, record.log, record.worker = result.action, result.log, result.worker
        record.memory = result.memory
        self._pin.add([result.action, *result.blobs])
        if problem := step.target.check_result(result):
            self._fail(step, "failed", problem)
            return
        if state == "cached":
            record.reason, record.started, record.seconds = "", None, result.seconds
        else:
            self._estimates.note_built(record.usual_seconds, result.seconds)
        if not step.needs.is_auxiliary:
            self._history.note(step.target.history_scope, step.target.name, step.name, result, record.pack)
        record.message = record.diagnostics = ""
        self._recorder.note_result(record, result)
        self.graph.finish(step, state, result)

    def _fail(self, step: Step, state: StepState, message: str, outputs: Mapping[str, File] = {}) -> None:
        self._pin.add(file.digest for file in outputs.values())
        if excuse := step.target.excuse(step):
            step.record.message = excuse
            self.graph.finish(step, "not_run")
            return
        step.record.message, step.record.dtypes = message, step.dtypes()
        self.graph.finish(step, state, outputs=outputs)
        if not self._settings.keep_going and not self._halted:
            if session := self._dispatcher.session:
                session.board.halt(session.name)
            else:
                self._halted = True

    def _deliver(self, target: Target) -> None:
        whole = all(step.result for step in target.steps)
        self.graph.begin_delivery(target)
        if publishing := target.deliver() if whole else target.give_up():
            self._publishing.add(publishing, partial(self._published, target, whole))
        else:
            self._settle(target, None)

    def _published(self, target: Target, whole: bool, outcome: Future[Delivery | None]) -> None:
        if not (error := outcome.exception()):
            self._settle(target, outcome.result())
        elif self._is_over:
            pass
        elif not isinstance(error, MissingBlob):
            raise error
        elif not self._may_repeat(target):
            raise FarmError(
                f"{error} It has lost {target.name}'s files many times. {EVICTION_FIX}"
            ) from error
        elif pause := self._pause_before_repeat(target):
            if self.graph.end_delivery(target):
                self.graph.pause(target, pause)
        else:
            self._find_lost(target.steps, partial(self._rebuild, target, whole))

    def _rebuild(self, target: Target, whole: bool, lost: list[Step]) -> None:
        if self.graph.end_delivery(target):
            self.graph.pause(target, 0)
            self.graph.again(lost or [step for step in target.steps[:1] if whole], LOST_FILES)

    def _settle(self, target: Target, delivery: Delivery | None) -> None:
        if self.graph.end_delivery(target):
            self.graph.settle(target)
        if self._bucket:
            self._bucket.save_target(target)
        target.record = self._recorder.settle(target.name, target.scope, delivery, target.record)

    def _find_lost(self, steps: Sequence[Step], then: Callable[[list[Step]], None]) -> None:
        """Finds the steps whose files the store has lost. A local step's are sent again from the snapshot."""
        blobs = {step: _blobs_of(step) for step in steps if step.outputs is not None and not step.work}

        def found(lost: Set[str]) -> None:
            damaged = [step for step in blobs if not lost.isdisjoint(_blobs_of(step))]
            for step in [step for step in damaged if step.record.state in UNSUCCESSFUL]:
                # Running it again could erase its failure.
                self._recorder.warn(f"The store has lost what {step.name} had made when it failed.")
                step.outputs = {}
            # One that is being redone already has no result.
            then([step for step in damaged if step.result])

        self.store_thread.add(self._uploads.recheck)
        self._ask_store(
            partial(self._store.unreadable, [blob for own in blobs.values() for blob in own]), found
        )

    def _may_repeat(self, what: Step | Target) -> bool:
        self._repeats[what] += 1
        return self._repeats[what] <= MAX_REPEATS

    def _pause_before_repeat(self, what: Step | Target) -> float:
        """In all over a minute, for which an NFS client can go on saying "not found" of a new file."""
        is_shared_folder = self._services.is_remote and kind_of(self._settings.store_place) == "folder"
        repeats = self._repeats[what]
        return 2 ** (repeats - 2) if is_shared_folder and 1 < repeats < MAX_REPEATS else 0

    def _post_again(self, old: Session) -> None:
        self._losses_in_a_row += 1
        if self._losses_in_a_row > MAX_REPEATS:
            raise FarmError(f"Redis keeps losing this build's place in the queue. {EVICTION_FIX}")
        self._recorder.say("Redis has lost this build's place in the queue. Posting its work again.")
        steps = self._dispatcher.start_over()
        self.store_thread.add(self._uploads.recheck)
        why = "Redis had lost its place in the queue"
        for step in steps:
            # Workers drop the steps of a build that is silent for a lease, as when it is suspended.
            self._recorder.interrupt(step.record, why, old.renewed_at + self._settings.lease)
        self.graph.again(steps, why)
        self._recorder.save(anew=True)
        self._old_sessions.append(old)

    def _close_old_sessions(self) -> None:
        """Only once their steps are posted again, so that workers go on with those that are running."""
        while self._old_sessions:
            self._old_sessions.pop().close()

    def _count_slots(self, workers: Sequence[WorkerInfo]) -> None:
        """The time that the embedded worker takes to start is the build's own."""
        if workers or self._services.is_remote or self._recorder.build.workers:
            self._slots.observe(workers)

    def _take_last_look(self, board: "Board") -> None:
        """A short build may not have seen its workers yet. And running steps' logs go with the build."""
        texts = self._running_logs(board)
        self._count_slots(board.workers())
        if texts:
            for number, digest in zip(texts, self._store.put(*map(str.encode, texts.values())), strict=True):
                self._recorder.journal.steps[number].log = digest

    def _running_logs(self, board: "Board") -> dict[int, str]:
        """By the step's number."""
        running = [step.record for step in self._dispatcher.posted.running]
        logs = zip(running, board.logs([record.ticket for record in running]), strict=True)
        return {record.number: log.as_text() for record, log in logs if log.data}

    def _warn_of_idle_workers(self, workers: Sequence[WorkerInfo]) -> None:
        for worker in workers:
            if worker.protocol != PROTOCOL:
                self._recorder.warn(f"The worker {worker.name} gets no work: it {worker.paused}.")
            elif worker.paused == DRAINED and worker.name in self._recorder.build.workers:
                self._recorder.warn(f"The worker {worker.name} was {worker.trouble}.")

    def _end_unplaceable(self) -> None:
        for step, message in self._shortage.withdraw_unplaceable(list(self._dispatcher.posted.queued)):
            if step.optional:
                step.record.message = message
                self.graph.finish(step, "skipped")
            else:
                self._fail(step, "error", message)


def _blobs_of(step: Step) -> list[str]:
    return step.result.blobs if step.result else [file.digest for file in (step.outputs or {}).values()]


def _will_not_start(step: Step) -> bool:
    return step.record.state == "waiting" and not step.needs.outlasts_a_halt


def _state_after(outcome: Outcome) -> StepState:
    return _OWN_FAULTS.get(outcome.fault, "error")


def _describe_failure(record: StepRecord, outcome: Outcome) -> str:
    attempts = record.failed_attempts
    if outcome.fault == "lost":
        hosts = ", ".join(attempt.worker for attempt in attempts if attempt.fault == "lost")
        return f"lost its lease three times in a row, on {hosts}. It may be crashing those hosts."
    if outcome.fault == "missing":
        fix = f"Give workers and submitters the same FARM_STORE. {EVICTION_FIX}"
        return f"{record.worker} cannot find its inputs. {fix}"
    message = outcome.message
    causes = {without_key_note(text) for text in (message, *(attempt.message for attempt in attempts))}
    if outcome.fault in _OWN_FAULTS and len(causes) == 1:
        # Reports add the hosts, after they have grouped the steps by this.
        return message
    message = f"on {record.worker}, {message}"
    if outcome.fault == "damaged":
        message += ". Check whether the step writes to it, or something cleans the scratch folder."
    return "; then ".join([*(f"on {attempt.worker}, {attempt.message}" for attempt in attempts), message])
