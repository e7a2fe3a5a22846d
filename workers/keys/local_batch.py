"""One call of make by a kernel of this worker: it sees to it that every key's object comes to be there.

Keys that are not cached go on the board, and the kernel gives up its slot. From then on, any slot of the
farm may take one. Those of this worker compile in the kernel's own sandbox, and others answer through
the store.
"""

import contextlib
import queue
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from statistics import median

from farm.action import TilingKeyCounts
from farm.board.messages import (
    MEMORY_MARGIN,
    BatchName,
    BatchStatus,
    BatchUpdate,
    KeyOffer,
    KeyReport,
    Notice,
    OwnBatch,
)
from farm.cann.compiler.makefile import KeyRecipe
from farm.cann.key_actions import KeyBatch
from farm.errors import FarmError
from farm.journal import with_key_note
from farm.store.tiling_keys import CompiledKey, KeyFacts, find_keys
from farm.system.content import write_content
from farm.system.logging import log
from farm.system.process import Launch, Watch
from workers.execute.compile import KeyFailed, compile_key
from workers.execute.execution import Abandoned
from workers.keys.context import KeyServices, RunningKernel, TakenKey
from workers.keys.key_sandbox import KeySandbox
from workers.retries import MAX_ATTEMPTS

# How many typical keys' time another worker gets, after the last key has left the board.
OVERDUE_FACTOR = 1.5


class LocalBatch:
    def __init__(
        self,
        services: KeyServices,
        kernel: RunningKernel,
        name: BatchName,
        keys: KeyBatch,
        recipes: Sequence[KeyRecipe],
        launch: Launch,
    ) -> None:
        self.name = name
        self.status = BatchStatus(waiting=0, interactive=kernel.share.interactive)
        self.is_on_board = False
        # The numbers of the keys that ran here when asc_opc ended.
        self.interrupted: list[str] = []
        self._services, self._kernel, self._key_batch, self._launch = services, kernel, keys, launch
        self._store, self._tally = services.workplace.store, kernel.tally
        self._cache_use = kernel.execution.ticket.cache
        # A key's index is its place in these two.
        self._recipes, self._entries = recipes, [entry for entry, _ in keys.recipes]
        self._memory = max(kernel.share.memory - kernel.watch.peak, kernel.share.memory // 2)
        self._notices: queue.SimpleQueue[Notice | None] = queue.SimpleQueue()
        self._told_counts: TilingKeyCounts | None = None
        self._key_sandbox: KeySandbox | None = None
        # Guards all that follows.
        self._changed = threading.Condition()
        self._left = set(range(len(recipes)))
        self._running: dict[int, Watch] = {}
        self._unsaved = 0
        self._kills: Counter[int] = Counter()
        self._seconds: list[float] = []
        self._empty_since: float | None = None
        # These wait on the board again, but may also still run on another worker.
        self._were_overdue: set[int] = set()
        self._error: Exception | None = None
        self._is_closed = False

    # For the thread that answers make

    def compile(self) -> None:
        """Returns when all objects are there and the kernel has a slot."""
        self._tally.total += len(self._left)
        try:
            if self._cache_use == "use":
                self._take_from_cache()
            if self._left:
                with self._separate_sandbox():
                    self._compile_the_rest()
        finally:
            self._tally.longest_seconds += max(self._seconds, default=0)

    def wait_until_saved(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._unsaved)

    def remove_from_cache(self) -> None:
        self._store.backend.remove("keys", self._entries)

    # For other threads

    @property
    def for_offer(self) -> OwnBatch:
        return OwnBatch(self.name.ticket, self.name.id, lacks_slot=not self._running)

    def _update(self) -> BatchUpdate:
        seen = max([self._tally.key_memory, *(watch.peak for watch in self._running.copy().values())])
        self._reserve(int(seen * MEMORY_MARGIN))
        return BatchUpdate(self.name, self._memory, show_to_others=not self._key_batch.outside_path)

    def _reserve(self, memory: int) -> None:
        """For each key from now on. A kernel's keys are alike, so what one needs the next may need too."""
        self._memory = max(self._memory, memory)

    def renewal(self) -> BatchUpdate:
        before, self._told_counts = self._told_counts, self._tally.counts
        return self._update()._replace(counts=None if before == self._told_counts else self._told_counts)

    def notify(self, notice: Notice | None = None) -> None:
        self._notices.put(notice)

    def note_status(self, status: BatchStatus) -> None:
        with self._changed:
            self.status = status
            # An interactive build may have joined a nightly's kernel.
            self._kernel.share.interactive |= status.interactive
            self._empty_since = None if status.waiting else self._empty_since or time.monotonic()
            self._set_clock()

    def accept(self, key: TakenKey, waiting: int) -> bool:
        """False if the key is no longer wanted. Otherwise `run_key` must follow."""
        with self._changed:
            is_wanted = key.index in self._left and key.index not in self._running
            if accepted := is_wanted and not (self._is_closed or self._error or self._kernel.watch.has_ended):
                self._running[key.index] = key.watch
                self._unsaved += 1
            self.note_status(BatchStatus(waiting=waiting, interactive=self.status.interactive))
            return accepted

    def run_key(self, key: TakenKey) -> None:
        try:
            if (compiled := self._compile_key(key)) and self._cache_use != "off":
                self._services.saver.save(
                    self._entries[key.index], compiled, self._kernel.toolkit, key.free_slot
                )
        except FarmError as error:
            log.warning("key_not_cached", name=self._kernel.sandbox.action.name, cause=str(error))
        except Abandoned:
            pass  # The kernel will find that its toolkit has changed.
        finally:
            with self._changed:
                self._unsaved -= 1
                self._changed.notify_all()

    def _compile_key(self, key: TakenKey) -> CompiledKey | None:
        workplace, started = self._services.workplace, time.monotonic()
        compiled = error = None
        try:
            compiled = self._write_object(key)
        except Abandoned:
            pass
        except Exception as failure:
            error = failure
        self._tally.add_use(workplace.worker, key.slot, time.monotonic() - started)
        with self._changed:
            del self._running[key.index]
            if compiled:
                self._note_done(key.index, compiled.facts, workplace.worker)
            self._set_clock()
            self._changed.notify_all()
        if self._kernel.watch.has_ended and not compiled:
            # A kernel's keys are stopped when asc_opc ends, which is no fault of the key.
            self.interrupted.append(self._recipes[key.index].number)
        elif error and key.index in self._left:
            self._retry_or_fail(key, error)
        return compiled

    def _write_object(self, key: TakenKey) -> CompiledKey:
        recipe, workplace = self._recipes[key.index], self._services.workplace
        if not self._key_sandbox:
            return compile_key(recipe, self._launch, self._kernel.sandbox, key.watch, workplace)
        compiled = self._key_sandbox.compile(key.index, key.watch)
        write_content(recipe.object, compiled.object)
        return compiled

    def _retry_or_fail(self, key: TakenKey, error: Exception) -> None:
        if isinstance(error, KeyFailed):
            self._kills[key.index] += 1
            if error.fault == "killed" and self._kills[key.index] < MAX_ATTEMPTS:
                self._reserve(2 * max(key.memory, key.watch.peak))
                # If Redis is unreachable, the key is offered again once it is overdue.
                with contextlib.suppress(FarmError):
                    self._offer_again([key.index], "to_compile")
                return
            error = KeyFailed(
                error.fault, with_key_note(str(error), self._recipes[key.index].number), error.log
            )
        self._error = self._error or error
        self.notify()

    def _take_from_cache(self) -> None:
        indexes = {entry: index for index, entry in enumerate(self._entries)}
        workplace = self._services.workplace
        for entry, key, _ in workplace.caches.search(indexes, partial(find_keys, scratch=workplace.scratch)):
            write_content(self._recipes[indexes[entry]].object, key.object)
            with self._changed:
                self._note_done(indexes[entry], key.facts, None)

    @contextlib.contextmanager
    def _separate_sandbox(self) -> Iterator[None]:
        """`doctor` and `verify` are there to find differences, so their keys run as on another worker."""
        workplace, capabilities = self._services.workplace, self._kernel.execution.capabilities
        with contextlib.ExitStack() as afterwards:
            if self._cache_use == "off" and not self._key_batch.outside_path:
                folder = workplace.folders.new()
                afterwards.callback(workplace.folders.release, folder, reusable=False)
                self._key_sandbox = KeySandbox(workplace, folder, self._key_batch, capabilities)
            yield

    def _compile_the_rest(self) -> None:
        services, kernel = self._services, self._kernel
        # Other workers are not woken for keys that this one has room for.
        has_room = len(self._left) <= services.capacity.slots - services.capacity.busy + 1
        try:
            self._offer(self._left, "to_compile", show_to_others=not has_room)
            kernel.end_slot_use()
            kernel.share.give_up_slot(kernel.watch.peak)
            services.wake()
            while self._left:
                self._handle_next_notice()
            kernel.share.wants_slot = True
            services.wake()
        finally:
            self._close()
        while not kernel.share.has_slot.wait(services.settings.tick):
            if kernel.watch.has_ended:
                raise Abandoned
        kernel.has_slot_since = time.monotonic()
        kernel.watch.set_clock(running=True)

    def _handle_next_notice(self) -> None:
        notice = None
        with contextlib.suppress(queue.Empty):
            notice = self._notices.get(timeout=self._services.settings.tick / 4)
        if self._kernel.watch.has_ended:
            raise Abandoned
        if self._error:
            raise self._error
        if notice and notice.report:
            self._receive(notice.report)
        elif notice:
            self._share()
        elif overdue := self._overdue():
            with self._changed:
                self._were_overdue |= overdue
            self._offer_again(overdue, "overdue")

    def _share(self) -> None:
        """If this fails, the keys stay on this host until another worker asks again."""
        with contextlib.suppress(FarmError):
            self._services.board.share_batch(self.name, self._store.put(self._key_batch.encode())[0])

    def _receive(self, report: KeyReport) -> None:
        index, entry = report.index, self._entries[report.index]
        self._tally.add_use(report.worker, report.slot, report.seconds, age=report.age)
        found = None
        if not report.fault and index in self._left:
            (found,) = find_keys(self._store, [entry], self._services.workplace.scratch)
        if self._cache_use == "off":
            self._store.backend.remove("keys", [entry])
        with self._changed:
            self._were_overdue.discard(index)
            if index not in self._left or (index in self._running and not found):
                return
            if found:
                self._note_done(index, found.facts, report.worker)
                self._stop([index])
        if found:
            write_content(self._recipes[index].object, found.object)
            return
        cause = report.message or "its object is not in the store"
        log.info("key_repeated", name=self._kernel.sandbox.action.name, worker=report.worker, cause=cause)
        # Only this host's verdict fails the kernel, so one faulty host cannot fail others' kernels.
        self._offer_again([index], "to_compile" if report.fault in ("killed", "host") else "to_confirm")

    def _overdue(self) -> set[int]:
        settings = self._services.settings
        with self._changed:
            elsewhere = self._left - self._running.keys()
            if not (elsewhere and self._empty_since) or (self._running and not self._seconds):
                return set()
            allowed = (
                OVERDUE_FACTOR * median(self._seconds) + settings.tick if self._seconds else settings.lease
            )
            return elsewhere if time.monotonic() - self._empty_since > allowed else set()

    def _offer_again(self, indexes: Iterable[int], why: KeyOffer) -> None:
        self._tally.repeated += len(indexes := list(indexes))
        self._offer(indexes, why)
        self._services.wake()

    def _offer(self, indexes: Iterable[int], why: KeyOffer, *, show_to_others: bool = True) -> None:
        update = self._update() if show_to_others else self._update()._replace(show_to_others=False)
        self.note_status(self._services.board.offer_keys(self._kernel.token, update, sorted(indexes), why))
        self.is_on_board = True

    def _note_done(self, index: int, facts: KeyFacts, worker: str | None) -> None:
        if index in self._left:
            self._left.remove(index)
            self._seconds.append(facts.seconds)
            self._tally.add_key(facts, worker)
        if not self._left:
            # Now, so that the slot of the last key goes to its kernel.
            self._kernel.share.wants_slot = True
            self.notify()

    def _set_clock(self) -> None:
        """The kernel's time limit leaves out the time in which it only waits for a slot."""
        if not self._is_closed:
            is_elsewhere = len(self._left) > self.status.waiting or bool(self._were_overdue & self._left)
            self._kernel.watch.set_clock(running=bool(self._running) or is_elsewhere)

    def _stop(self, indexes: Iterable[int]) -> None:
        """Returns when none of them can write its object any more."""
        watches = {index: self._running[index] for index in indexes if index in self._running}
        for watch in watches.values():
            watch.stopped = True
        while watches.keys() & self._running.keys():
            # Again and again, since a key that was just accepted has no process yet.
            self._services.workplace.supervisor.enforce()
            self._changed.wait(0.02)

    def _close(self) -> None:
        with self._changed:
            self._set_clock()
            self._is_closed = True
            self._stop(list(self._running))
        # The board drops it anyway when the kernel's lease ends.
        with contextlib.suppress(FarmError):
            self._services.board.close_batch(self.name)
