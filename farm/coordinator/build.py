"""One run of the coordinator. A producer adds targets from its own thread while the build runs them."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from farm.coordinator.graph import Step, Target
from farm.coordinator.local_step import StepReport
from farm.coordinator.recorder import Observer, Recorder
from farm.coordinator.scheduler import Scheduler
from farm.coordinator.session import BoardUpdate
from farm.coordinator.watchdog import Interrupted, Watchdog
from farm.errors import Cancelled, Crash, FarmError
from farm.journal import Journal
from farm.services import Services
from farm.store.eviction import sweep_if_due
from farm.store.history import History
from farm.store.pins import Pin
from farm.store.snapshot import Snapshot
from farm.system.crashes import as_farm_error
from farm.system.threads import briefly

Producer = Callable[["Build"], object]
HISTORY_SECONDS = 10
POLL_SECONDS = 0.05


class BuildOver(Exception):
    """Raised in a producer that goes on after its build has ended."""


@dataclass(frozen=True)
class AddTarget:
    target: Target


@dataclass(frozen=True)
class Say:
    text: str
    is_warning: bool = False


class CheckTargets:
    """A target may have become ready."""


class AcceptInput:
    pass


class Stop:
    pass


@dataclass(frozen=True)
class ProducerEnded:
    error: BaseException | None = None


Message = AddTarget | Say | CheckTargets | AcceptInput | Stop | ProducerEnded | BoardUpdate | StepReport


class Build:
    """Only the thread in `run` changes the graph. Any thread may call the rest, which send it messages."""

    def __init__(
        self, services: Services, command: str, title: str, observers: Sequence[Observer] = ()
    ) -> None:
        self.services = services
        self.settings = services.settings
        self.snapshot = Snapshot(self.settings.home)
        self.history = History(services.caches, simulated=services.simulate)
        self.over = threading.Event()
        self._recorder = Recorder(services, command, title, observers)
        self.record, self.journal = self._recorder.build, self._recorder.journal
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._pin = Pin(services.records, self.record.id)
        self._scheduler = Scheduler(
            services, self._recorder, self.snapshot, self.history, self._pin, self._inbox.put
        )
        services.caches.warn = self.warn
        self._next_history = time.monotonic() + HISTORY_SECONDS
        self._endings: list[Callable[[], Iterable[str] | None]] = []
        self._producing = True
        self._stopped = False

    def add(self, target: Target) -> None:
        self._send(AddTarget(target))

    def report(self, report: StepReport) -> None:
        self._send(report)

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """For a producer that goes on when some of its targets are settled."""
        while not condition():
            if self.over.wait(POLL_SECONDS):
                raise BuildOver

    def hurry(self, steps: Iterable[Step]) -> None:
        """Moves steps ahead of the build's others, when it next updates its estimates."""
        for step in steps:
            step.urgent = True

    def say(self, text: str) -> None:
        self._send(Say(text))

    def warn(self, text: str) -> None:
        # Never refused, since a target may warn while the build is ending.
        self._inbox.put(Say(text, is_warning=True))

    def check_targets(self) -> None:
        self._send(CheckTargets())

    def accept_input(self) -> None:
        """The input has been read, and has no mistake that would end the build."""
        self._send(AcceptInput())

    def say_and_accept_input(self, text: str) -> None:
        """For a wait for workers before the input is read. It can take any time, so the user may leave."""
        self.say(text)
        self.accept_input()

    def at_end(self, ending: Callable[[], Iterable[str] | None]) -> None:
        """Runs however the build ends, after the last delivery. It returns warnings."""
        self._endings.append(ending)

    def stop(self) -> None:
        """Ends the build without an error. What has not finished is dropped."""
        self._send(Stop())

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
        errors: list[FarmError] = []
        watchdog = Watchdog(self._renew_and_check_cancel, self.settings.tick)
        with self._collecting_errors(errors):
            try:
                self._pin.renew()
                self._endings.append(lambda: self._tidy(errors))
                threading.Thread(target=self._produce, args=[producer], name="producer", daemon=True).start()
                watchdog.start()
                self._loop(watchdog)
            finally:
                watchdog.stop_interrupting()
        # Again, in case the interruption came just before the first call.
        watchdog.stop_interrupting()
        self.over.set()
        ended = time.time()
        if errors:
            self.services.stop_retrying()
        for ending in (
            on_end,
            self._leave_board,
            self._scheduler.give_up_on_the_rest,
            *reversed(self._endings),
        ):
            with self._collecting_errors(errors):
                for warning in ending() or ():
                    self._recorder.warn(warning)
        # A crash comes first, and otherwise the earliest error.
        error = min(errors, key=lambda error: not isinstance(error, Crash), default=None)
        self._recorder.conclude(error, ended, stopped=self._stopped)
        try:
            finish(self.journal)
        except (Exception, KeyboardInterrupt) as cause:
            # The command exits with this error's code even if kernels failed, so the journal says the same.
            late = as_farm_error(cause) if isinstance(cause, Exception) else Cancelled("Interrupted.")
            self.record.end(late.exit_code, late)
            raise late from None
        finally:
            watchdog.close()
            self._recorder.save_conclusion()
        return self.journal

    def _send(self, message: Message) -> None:
        if self.over.is_set():
            raise BuildOver
        self._inbox.put(message)

    def _produce(self, producer: Producer) -> None:
        try:
            with contextlib.suppress(BuildOver):
                producer(self)
            self._inbox.put(ProducerEnded())
        except BaseException as error:
            self._inbox.put(ProducerEnded(error))

    def _loop(self, watchdog: Watchdog) -> None:
        next_tick = 0.0
        while not self._stopped and (
            self._producing or not self._scheduler.graph.is_empty or self._inbox.qsize()
        ):
            watchdog.check()
            with contextlib.suppress(queue.Empty):
                first = self._inbox.get(timeout=max(0, next_tick - time.monotonic()))
                for message in [first, *(self._inbox.get() for _ in range(self._inbox.qsize()))]:
                    self._handle(message)
            # Here, all that workers have reported is pinned.
            if time.monotonic() >= next_tick:
                self._tick()
                next_tick = time.monotonic() + self.settings.tick
            self._scheduler.advance(watchdog.check)

    def _handle(self, message: Message) -> None:
        match message:
            case BoardUpdate():
                self._scheduler.apply(message)
            case StepReport():
                self._scheduler.apply_report(message)
            case AddTarget(target):
                self._scheduler.graph.add(target)
            case Say(text, is_warning):
                (self._recorder.warn if is_warning else self._recorder.say)(text)
            case CheckTargets():
                pass  # It only wakes the loop, which then advances the scheduler.
            case AcceptInput():
                self._recorder.accept_input()
            case Stop():
                self._stopped = True
            case ProducerEnded(error):
                self._producing, self.record.has_all_steps = False, True
                if error:
                    raise error

    def _tick(self) -> None:
        if embedded := self.services.embedded:
            embedded.check()
            self.record.socket = str(embedded.socket)
        self._scheduler.update_estimates()
        self._pin.save()
        self._recorder.save()
        if time.monotonic() >= self._next_history:
            self.history.save()
            self._next_history = time.monotonic() + HISTORY_SECONDS

    def _renew_and_check_cancel(self) -> None:
        """Runs in the watchdog's thread."""
        self.services.journals.keep_alive(self.record.id)
        self._pin.renew()
        if by := self.services.journals.cancelled_by(self.record):
            raise Cancelled(f"Cancelled by {by}.")

    def _leave_board(self) -> None:
        try:
            self._scheduler.leave_board()
        finally:
            self.services.close()

    def _tidy(self, errors: Sequence[FarmError]) -> Iterator[str]:
        """The build's work is done by now, so trouble here is only worth a warning."""
        # The sweep comes first, since in a full store it makes the room for all else.
        for task in (self._sweep, self._pin.release, self.history.save):
            try:
                # The store may be what has failed, or what the user would not wait for.
                briefly(task) if errors else task()
            except FarmError as error:
                yield f"Old entries were not removed from the store. {error}"

    def _sweep(self) -> None:
        if self._scheduler.has_added_to_store:
            with contextlib.suppress(FarmError):
                self._pin.save()
            sweep_if_due(self.services.store, self.services.records, self.settings.size_limit)

    @contextlib.contextmanager
    def _collecting_errors(self, errors: list[FarmError]) -> Iterator[None]:
        try:
            yield
        except FarmError as error:
            errors.append(self._root_cause(error))
        except Interrupted as interruption:
            errors.append(self._root_cause(interruption.cause))
        except KeyboardInterrupt:
            errors.append(Cancelled("Interrupted."))
        except Exception as error:
            errors.append(as_farm_error(error))

    def _root_cause(self, error: FarmError) -> FarmError:
        try:
            if self.services.embedded and type(error).exit_code == FarmError.exit_code:
                self.services.embedded.check()
        except FarmError as cause:
            return cause
        return error
