"""One run of the coordinator. A producer adds targets from its own thread while the build runs them."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

from farm.coordinator.bucket_uploads import BucketUploads
from farm.coordinator.graph import Step, Target
from farm.coordinator.local_step import LocalStep
from farm.coordinator.recorder import Observer, Recorder
from farm.coordinator.scheduler import Scheduler
from farm.coordinator.totals import Totals
from farm.coordinator.usage import UsageRecorder
from farm.errors import LOCAL_ADVICE, Cancelled, Crash, FarmError
from farm.journal import Journal
from farm.services import Services
from farm.stats.stored import save_usage
from farm.store.history import History
from farm.store.pins import Pin
from farm.store.snapshot import Snapshot
from farm.system.crashes import as_farm_error
from farm.system.retrying import Unavailable, tolerating
from farm.system.threads import briefly
from farm.upkeep import sweep_if_due
from farm.waits import waiting

Producer = Callable[["Build"], object]
# A call that the build's loop makes for another thread.
Message = Callable[[], object]
HISTORY_SECONDS = 10
_HISTORY_LOST = "The history was not saved"


class BuildOver(Exception):
    """Raised in a producer that goes on after its build has ended."""


class Build:
    """Only the thread in `run` changes the graph and the journal. The other methods send it messages."""

    def __init__(
        self, services: Services, command: str, title: str, observers: Sequence[Observer] = ()
    ) -> None:
        self.services = services
        self.settings = services.settings
        self.snapshot = Snapshot(self.settings.home)
        self.history = History(services.caches, simulated=services.simulate, user=self.settings.share_holder)
        self.over = threading.Event()
        self._totals = Totals(services)
        self.usage = UsageRecorder(self.settings.share_holder)
        self._recorder = Recorder(services, command, title, [*observers, self._totals, self.usage])
        self.record, self.journal = self._recorder.build, self._recorder.journal
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._pin = Pin(services.records, self.record.id)
        services.caches.sources.warn = self.warn
        self._bucket: BucketUploads | None = None
        if writer := services.bucket_writer:
            self._bucket = BucketUploads(
                services, writer, self.record.id, self.snapshot, self.history, self.warn
            )
        self._scheduler = Scheduler(
            services,
            self._recorder,
            self.snapshot,
            self.history,
            self._pin,
            self._bucket,
            self._totals,
            self._inbox.put,
        )
        self._cancelled_by = ""
        self._next_history = time.monotonic() + HISTORY_SECONDS
        self._endings: list[Callable[[], object]] = []
        self._errors: list[FarmError] = []
        self._producing = True
        self._stopped = False
        if services.why_no_farm:
            self.warn(f"This build runs on this host, as local_fallback is set. {services.why_no_farm}")

    def add(self, target: Target) -> None:
        self.send(partial(self._scheduler.graph.add, target))

    def start(self, step: LocalStep, after: Sequence[Target] = ()) -> None:
        """Lets a step that was added run, once these targets are settled, however they have fared."""
        self.send(partial(self._scheduler.graph.start_after, step.step, after))

    def wait_for(self, step: LocalStep) -> None:
        """For a producer whose next targets depend on a step that it has added."""
        while not (step.has_ended.wait(self.settings.tick) or self.over.is_set()):
            pass
        if self.over.is_set():
            raise BuildOver

    def hurry(self, steps: Iterable[Step]) -> None:
        """Moves steps ahead of the build's others, when it next updates its estimates."""
        for step in steps:
            self.send(partial(setattr, step, "urgent", True))

    def drop(self, steps: Mapping[Step, str]) -> None:
        """For steps that nobody wants any longer, each with the reason."""
        self.send(partial(self._scheduler.drop, steps))

    def say(self, text: str) -> None:
        self.send(partial(self._recorder.say, text))

    def warn(self, text: str) -> None:
        # Never refused, since a target may warn while the build is ending.
        self._inbox.put(partial(self._recorder.warn, text))

    def describe(self, **fields: object) -> None:
        """Sets fields of the build's record, and adds to those that are lists."""
        self._inbox.put(partial(self._recorder.describe, fields))

    def wake_loop(self) -> None:
        """For when a target may have become ready."""
        self.send(lambda: None)

    def accept_input(self) -> None:
        """The input has been read, and has no mistake that would end the build."""
        self.send(lambda: None if self.over.is_set() else self._recorder.accept_input())

    def say_and_accept_input(self, text: str) -> None:
        """For a wait for workers before the input is read. It can take any time, so the user may leave."""
        self.say(text)
        self.accept_input()

    def at_end(self, ending: Callable[[], object]) -> None:
        """Runs however the build ends, after the last delivery. The last that was added runs first."""
        self.send(partial(self._endings.append, ending))

    def check_at_end(self, check: Callable[[], None]) -> None:
        """Runs at the end, unless an error or a cancel has ended the build. It raises to fail the build."""
        self.at_end(lambda: None if self._errors else check())

    def stop(self) -> None:
        """Ends the build without an error. What has not finished is dropped."""
        self.send(partial(setattr, self, "_stopped", True))

    def send(self, message: Message) -> None:
        if self.over.is_set():
            raise BuildOver
        self._inbox.put(message)

    def run(
        self,
        producer: Producer,
        on_end: Callable[[], None] = lambda: None,
        finish: Callable[[Journal], None] = lambda _: None,
    ) -> Journal:
        """Returns once the producer has, and every target is settled. Errors end up in the journal.

        `on_end` is the first thing to run when the build ends, however it does. `finish` is the last. It may
        change the journal, and others see the build as running until it has returned.
        """
        concluded = threading.Event()
        watcher = threading.Thread(target=self._watch, args=[concluded], name="watcher", daemon=True)
        watcher.start()
        with self._collecting_errors():
            with self._keeping_pin():
                self._pin.renew()
            self._endings += [self._tidy, self._finish_uploads]
            threading.Thread(target=self._produce, args=[producer], name="producer", daemon=True).start()
            self._loop()
        self.over.set()
        ended = time.time()
        self._recorder.end_work(ended)
        if self._errors:
            self.services.stop_retrying()
        for ending in (self._scheduler.stop, on_end, self._leave_board, self._scheduler.give_up_on_the_rest):
            self._end_with(ending)
        while self._endings:
            self._end_with(self._endings.pop())
        # A crash comes first, then a cancel, which makes other calls fail, and otherwise the earliest error.
        error = min(
            self._errors, key=lambda e: (not isinstance(e, Crash), not isinstance(e, Cancelled)), default=None
        )
        self._recorder.conclude(error, ended, stopped=self._stopped)
        if self.record.state == "cancelled":
            self.record.cancelled_by = self._cancelled_by or self.record.owner
        try:
            finish(self.journal)
        except (Exception, KeyboardInterrupt) as cause:
            # The command exits with this error's code even if kernels failed, so the journal says the same.
            late = as_farm_error(cause) if isinstance(cause, Exception) else Cancelled("Interrupted.")
            self.record.end(late.exit_code, late)
            raise late from None
        finally:
            concluded.set()
            watcher.join()
            self.save_conclusion()
        return self.journal

    def save_conclusion(self) -> None:
        usage = self.usage.record(self.journal)
        if self._bucket:
            save = partial(self._bucket.save_journal, self.journal, usage, is_hurried=bool(self._errors))
            self._end_with(save)
        else:
            effect = "`farm stats` will not count this build"
            self._end_with(partial(self._keep_up, effect, partial(save_usage, self.services.tier, usage)))
        self._recorder.save_conclusion()

    def _produce(self, producer: Producer) -> None:
        try:
            with contextlib.suppress(BuildOver):
                producer(self)
            self._inbox.put(partial(self._producer_ended, None))
        except BaseException as error:
            self._inbox.put(partial(self._producer_ended, error))

    def _producer_ended(self, error: BaseException | None) -> None:
        if not self.over.is_set():
            self._producing, self.record.has_all_steps = False, True
            if error:
                raise error

    def _loop(self) -> None:
        next_tick, scheduler = 0.0, self._scheduler
        while not self._stopped and (
            self._producing
            or not (scheduler.graph.is_empty and scheduler.store_thread.is_idle and self._inbox.empty())
        ):
            with contextlib.suppress(queue.Empty):
                self._inbox.get(timeout=max(0, next_tick - time.monotonic()))()
            for _ in range(self._inbox.qsize()):
                self._inbox.get()()
            if time.monotonic() >= next_tick:
                self._tick()
                next_tick = time.monotonic() + self.settings.tick
            scheduler.advance()
            self._recorder.note_activity(scheduler.wait_reasons.activity)

    def _tick(self) -> None:
        if embedded := self.services.embedded:
            embedded.check()
            self.record.socket = str(embedded.socket)
            self._scheduler.save_running_logs()
        self._scheduler.update_estimates()
        # While the store thread works, the build uses entries that it has not yet pinned.
        if self._scheduler.store_thread.is_idle:
            with self._keeping_pin():
                self._pin.save()
            self._scheduler.make_room()
        self._recorder.save()
        if self._bucket:
            self._bucket.tick()
        if time.monotonic() >= self._next_history:
            self._scheduler.store_thread.add(partial(self._try, _HISTORY_LOST, self.history.save_later()))
            self._next_history = time.monotonic() + HISTORY_SECONDS

    def _watch(self, concluded: threading.Event) -> None:
        """Shows that the build is alive until its reports are written, and tells the loop of a cancel."""
        while not concluded.wait(self.settings.tick):
            try:
                by = None
                with self._keeping_pin():
                    self.services.journals.keep_alive(self.record.id)
                    self._pin.renew()
                with self._keeping_pin():
                    by = self.services.journals.cancelled_by(self.record)
                if by:
                    self._cancelled_by = by
                    raise self._cancellation()
                self._totals.send()
            except Exception as error:
                if not self.over.is_set():
                    self._inbox.put(partial(self._end_for, as_farm_error(error)))
                if isinstance(error, Cancelled):
                    # The loop may be waiting for a Redis that is away.
                    self.services.stop_retrying()

    def _cancellation(self) -> Cancelled:
        return Cancelled(f"Cancelled by {self._cancelled_by}.")

    def _end_for(self, error: FarmError) -> None:
        if self._errors or not self.over.is_set():
            raise error

    def _end_with(self, ending: Callable[[], object]) -> None:
        with self._collecting_errors():
            ending()
        for _ in range(self._inbox.qsize()):
            with self._collecting_errors():
                self._inbox.get()()

    def _leave_board(self) -> None:
        try:
            self._scheduler.leave_board()
        finally:
            self.services.close()

    def _finish_uploads(self) -> None:
        def is_hurried() -> bool:
            if self._cancelled_by and not self._errors:
                raise self._cancellation()
            return bool(self._errors)

        def say_and_save(text: str) -> None:
            self._recorder.say(text)
            self._recorder.save()

        if self._bucket:
            try:
                with waiting(say_and_save) as announce:
                    self._bucket.finish(self._scheduler.graph.open_targets, is_hurried, announce)
            finally:
                self.record.not_saved = self._bucket.not_saved()

    def _tidy(self) -> None:
        # The sweep comes first, since in a full store it makes the room for all else.
        tasks = {
            "Old entries were not removed from the store": self._sweep,
            "Sweeps will spare this build's files for ten minutes": self._pin.release,
            _HISTORY_LOST: self.history.save_later(),
        }
        for effect, task in tasks.items():
            self._keep_up(effect, task)
        briefly(self._totals.send)

    def _keep_up(self, effect: str, task: Callable[[], object]) -> None:
        # The store may be what has failed, or what the user would not wait for.
        briefly(task) if self._errors else self._try(effect, task)

    def _sweep(self) -> None:
        if self._scheduler.has_added_to_store:
            with contextlib.suppress(FarmError):
                self._pin.save()
            sweep_if_due(self.services, self.warn, bucket_is_away=bool(self.record.not_saved))

    def _try(self, effect: str, upkeep: Callable[[], object]) -> None:
        """Upkeep never fails a build."""
        try:
            upkeep()
        except (FarmError, OSError) as error:
            self.warn(f"{effect}. {as_farm_error(error)}")

    def _keeping_pin(self) -> contextlib.AbstractContextManager[None]:
        return tolerating("Other users cannot see that this build is running", self.warn)

    @contextlib.contextmanager
    def _collecting_errors(self) -> Iterator[None]:
        try:
            yield
        except FarmError as error:
            self._errors.append(self._root_cause(error))
        except KeyboardInterrupt as interruption:
            self._errors.append(Cancelled(str(interruption) or "Interrupted."))
        except Exception as error:
            self._errors.append(as_farm_error(error))

    def _root_cause(self, error: FarmError) -> FarmError:
        try:
            if self.services.embedded and type(error).exit_code == FarmError.exit_code:
                self.services.embedded.check()
        except FarmError as cause:
            return cause
        if isinstance(error, Unavailable) and self.services.is_about_the_farm(error):
            return type(error)(f"{error} {LOCAL_ADVICE}")
        return error
