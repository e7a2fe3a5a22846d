"""One run of the coordinator. A producer adds targets from its own thread while the build runs them."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from farm.coordinator.graph import Step, Target
from farm.coordinator.recorder import Observer, Recorder
from farm.coordinator.scheduler import Scheduler
from farm.coordinator.session import BoardUpdate
from farm.errors import Cancelled, Crash, FarmError
from farm.journal import Journal
from farm.services import Services
from farm.store.eviction import Pin, sweep_if_due
from farm.store.history import History
from farm.store.snapshot import Snapshot
from farm.system.crashes import as_farm_error

Producer = Callable[["Build"], None]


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


class Stop:
    pass


@dataclass(frozen=True)
class ProducerEnded:
    error: BaseException | None = None


Message = AddTarget | Say | CheckTargets | Stop | ProducerEnded | BoardUpdate


class Build:
    """Only the thread in `run` changes the graph. Any thread may call the rest, which send it messages."""

    def __init__(
        self, services: Services, command: str, title: str, observers: Sequence[Observer] = ()
    ) -> None:
        self.services = services
        self.settings = services.settings
        self.snapshot = Snapshot(self.settings.home)
        self.history = History(services.store, simulated=services.simulate)
        self.over = threading.Event()
        self._recorder = Recorder(services, command, title, observers)
        self.record = self._recorder.build
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._scheduler = Scheduler(services, self._recorder, self.snapshot, self.history, self._inbox.put)
        self._endings: list[Callable[[], Iterable[str] | None]] = []
        self._producing = True
        self._stopped = False

    def add(self, target: Target) -> None:
        self._send(AddTarget(target))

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

    def at_end(self, ending: Callable[[], Iterable[str]]) -> None:
        """Runs however the build ends, after the last delivery. It returns warnings."""
        self._endings.append(ending)

    def stop(self) -> None:
        """Ends the build without an error. What has not finished is dropped."""
        self._send(Stop())

    def run(self, producer: Producer) -> Journal:
        """Returns once the producer has, and every target is settled. Errors end up in the journal."""
        errors: list[FarmError] = []
        with self._collecting_errors(errors):
            pin = Pin(self.services.store, self.record.id)
            self._endings.append(partial(self._tidy, pin))
            threading.Thread(target=self._produce, args=[producer], name="producer", daemon=True).start()
            self._loop(pin)
        self.over.set()
        if errors:
            self.services.stop_retrying()
        for ending in (self._leave_board, self._scheduler.give_up_on_the_rest, *reversed(self._endings)):
            with self._collecting_errors(errors):
                for warning in ending() or ():
                    self._recorder.warn(warning)
        # A crash comes first, and otherwise the earliest error.
        error = min(errors, key=lambda error: not isinstance(error, Crash), default=None)
        self._recorder.conclude(error, stopped=self._stopped)
        return self._recorder.journal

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

    def _loop(self, pin: Pin) -> None:
        next_tick = 0.0
        while not self._stopped and (
            self._producing or not self._scheduler.graph.is_empty or self._inbox.qsize()
        ):
            if time.monotonic() >= next_tick:
                self._tick(pin)
                next_tick = time.monotonic() + self.settings.tick
            with contextlib.suppress(queue.Empty):
                first = self._inbox.get(timeout=max(0, next_tick - time.monotonic()))
                for message in [first, *(self._inbox.get() for _ in range(self._inbox.qsize()))]:
                    self._handle(message)
            self._scheduler.advance()

    def _handle(self, message: Message) -> None:
        match message:
            case BoardUpdate():
                self._scheduler.apply(message)
            case AddTarget(target):
                self._scheduler.graph.add(target)
            case Say(text, is_warning):
                (self._recorder.warn if is_warning else self._recorder.say)(text)
            case CheckTargets():
                pass  # It only wakes the loop, which then advances the scheduler.
            case Stop():
                self._stopped = True
            case ProducerEnded(error):
                self._producing = False
                if error:
                    raise error

    def _tick(self, pin: Pin) -> None:
        if embedded := self.services.embedded:
            embedded.check()
            self.record.socket = str(embedded.socket)
        if by := self.services.journals.cancelled_by(self.record):
            raise Cancelled(f"Cancelled by {by}.")
        pin.renew()
        self._scheduler.update_estimates()
        self.history.save()
        self._recorder.save()

    def _leave_board(self) -> None:
        try:
            self._scheduler.leave_board()
        finally:
            self.services.close()

    def _tidy(self, pin: Pin) -> None:
        """The build's work is done by now, so trouble here is only worth a warning."""
        try:
            # The sweep comes first, since in a full store it makes the room for all else.
            if self._scheduler.has_used_board:
                sweep_if_due(self.services.store, self.settings.store_limit)
            pin.release()
            self.history.save()
        except FarmError as error:
            self._recorder.warn(f"The store was not tidied. {error}")

    @contextlib.contextmanager
    def _collecting_errors(self, errors: list[FarmError]) -> Iterator[None]:
        try:
            yield
        except FarmError as error:
            errors.append(self._root_cause(error))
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
