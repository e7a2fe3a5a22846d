"""The files and programs of a batch whose kernel runs on this worker. `batch.py` decides what is done."""

import contextlib
import os
import queue
import secrets
import time
from collections.abc import Callable, Iterator, Sequence, Set
from functools import partial

from farm.cann.compiler.makefile import KeyRecipe
from farm.cann.key_actions import KeyBatch
from farm.errors import FarmError
from farm.store.tiling_keys import CompiledKey, KeyFacts, find_keys
from farm.system.content import digest_of_content, write_content
from farm.system.logging import log
from farm.system.process import Launch, Watch
from workers.execute.compile import KeyLauncher, NewLog, compile_key
from workers.execute.execution import Abandoned, Execution
from workers.keys.attempt import KeyEnd
from workers.keys.context import KeyServices
from workers.keys.kernel import Kernel
from workers.keys.key_pack import KeyPack
from workers.keys.key_sandbox import KeySandbox
from workers.keys.running_key import RunningKey


class OwnBatchRunner:
    def __init__(
        self,
        services: KeyServices,
        execution: Execution,
        launcher: KeyLauncher,
        pack: KeyPack,
        keys: KeyBatch,
        recipes: Sequence[KeyRecipe],
        launch: Launch,
    ) -> None:
        self.id = secrets.token_hex(8)
        self.numbers: Sequence[str] = [recipe.number for recipe in recipes]
        self.entries = [entry for entry, _ in keys.recipes]
        self.outside_path, self.can_move = keys.outside_path, not keys.outside_path
        self.is_cached = execution.ticket.cache != "off" and not execution.unhashed_path
        # By index: the worker that made each object, if it is one of this farm, and the object's digest.
        self.origins: dict[int, tuple[str, str]] = {}
        # Whether an object has come from a cache or another worker.
        self.has_foreign_objects = False
        # What one of the keys has printed.
        self.last_log = ""
        self._services, self._workplace, self._execution = services, services.workplace, execution
        self._launcher, self._sandbox, self._pack = launcher, launcher.sandbox, pack
        self._key_batch, self._recipes, self._launch = keys, recipes, launch
        self._key_sandbox: KeySandbox | None = None
        # For the thread that answers make, until None.
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._fetched: dict[int, tuple[str, str]] = {}
        self._ending: tuple[Set[int], Exception | None] = set(), None
        self._last_save = 0.0

    # For the thread that answers make

    def compile(self, kernel: Kernel, watch: Watch, *, use_cache: bool) -> None:
        """Returns when all objects are there and the kernel has a slot. `watch` is that of asc_opc."""
        cached = self._take_from_cache() if use_cache else {}
        if len(cached) < len(self.entries):
            self._workplace.supervisor.measure()
        # Each key has its own time limit, and waiting for a slot is not the kernel's fault.
        watch.set_clock(running=False)
        try:
            with self._separate_sandbox():
                self._serve(kernel, cached, watch)
        finally:
            watch.set_clock(running=True)
        fetched, error = self._ending
        if error:
            raise error
        for index, origin in self._fetched.items():
            if index in fetched:
                self.origins[index] = origin
                os.replace(self._fetched_path(index), self._object(index))
            else:
                os.unlink(self._fetched_path(index))
        self.has_foreign_objects = bool(cached or fetched)

    def wait_until_saved(self) -> None:
        self._services.saver.flush(self._last_save)

    def remove_from_cache(self) -> None:
        if self.is_cached:
            self._pack.discard(self.entries)

    def _take_from_cache(self) -> dict[int, KeyFacts]:
        indexes, found = {entry: index for index, entry in enumerate(self.entries)}, {}
        for entry, key, source in self._pack.find(indexes):
            write_content(self._object(indexes[entry]), key.object)
            self.origins[indexes[entry]] = "" if source else key.facts.worker, digest_of_content(key.object)
            found[indexes[entry]], self.last_log = key.facts, key.facts.log
        return found

    @contextlib.contextmanager
    def _separate_sandbox(self) -> Iterator[None]:
        """`doctor` and `verify` are there to find differences, so their keys run as on another worker."""
        workplace, installation = self._workplace, self._execution.installation
        with contextlib.ExitStack() as afterwards:
            if self._execution.ticket.cache == "off" and not self._key_batch.outside_path:
                folder = workplace.folders.new()
                afterwards.callback(workplace.folders.release, folder, reusable=False)
                self._key_sandbox = KeySandbox(workplace, folder, self._key_batch, installation)
                afterwards.callback(self._key_sandbox.close)
            yield

    def _serve(self, kernel: Kernel, cached: dict[int, KeyFacts], watch: Watch) -> None:
        loop = self._services.loop
        loop.send(partial(loop.kernels.add_batch, kernel, self, cached, watch.peak))
        # If it ends later, its own thread says so.
        if watch.has_ended:
            loop.send(partial(loop.kernels.give_up, kernel))
        while call := self._calls.get():
            try:
                call()
            except Exception as error:
                loop.send(partial(loop.kernels.give_up, kernel, error))

    def _upload(self, then: Callable[[str | None], None]) -> None:
        blob = None
        with contextlib.suppress(FarmError):
            (blob,) = self._workplace.store.put(self._key_batch.encode())
        self._services.loop.send(partial(then, blob))

    def _fetch(self, index: int, then: Callable[[KeyFacts | None], None]) -> None:
        store, entries, key = self._workplace.store, [self.entries[index]], None
        if index not in self._fetched:
            (key,) = find_keys(store, entries, self._workplace.scratch)
        if key:
            write_content(self._fetched_path(index), key.object)
            self._fetched[index] = key.facts.worker, digest_of_content(key.object)
        if key and self.is_cached:
            self._pack.note_fetched(self.entries[index], key)
        if self._execution.ticket.cache == "off":
            store.backend.remove("keys", entries)
        self._services.loop.send(partial(then, key.facts if key else None))

    def _fetched_path(self, index: int) -> str:
        """Not the object's own, which an attempt on this worker may still be writing."""
        return self._sandbox.on_host(f"{self._recipes[index].object}.fetched")

    def _object(self, index: int) -> str:
        return self._sandbox.on_host(self._recipes[index].object)

    # For the slot loop

    def start(self, index: int, then: Callable[[KeyEnd], None]) -> RunningKey:
        key = RunningKey(self._services, self._execution.ticket, self._execution.abort)
        return key.start(partial(self._compile_key, index), partial(self._save, index), then)

    def upload(self, then: Callable[[str | None], None]) -> None:
        self._calls.put(partial(self._upload, then))

    def fetch(self, index: int, then: Callable[[KeyFacts | None], None]) -> None:
        self._calls.put(partial(self._fetch, index, then))

    def end(self, fetched: Set[int], error: Exception | None) -> None:
        self._ending = fetched, error
        self._calls.put(None)

    def _save(self, index: int, key: CompiledKey) -> None:
        toolkit, self.last_log = self._execution.installation.toolkit, key.facts.log
        if toolkit and self.is_cached:
            entry, key.facts.key_pack = self.entries[index], self._pack.name
            self._services.saver.add(
                self._workplace.caches.own, entry, key, toolkit, partial(self._saved, entry, key)
            )
            self._last_save = time.monotonic()

    # For a key's thread, and the saver's

    def _compile_key(self, index: int, watch: Watch, new_log: NewLog) -> CompiledKey:
        if self._key_sandbox:
            key = self._key_sandbox.compile(index, watch, new_log)
            write_content(self._object(index), key.object)
        else:
            key = compile_key(self._recipes[index], self._launch, self._launcher, watch, new_log)
        self.origins[index] = self._workplace.worker, digest_of_content(key.object)
        return key

    def _saved(self, entry: str, key: CompiledKey, error: Exception | None) -> None:
        if not error:
            self._pack.note_saved(entry, key)
        # The kernel will find for itself that its toolkit has changed.
        elif not isinstance(error, Abandoned):
            log.warning("key_not_cached", name=self._sandbox.action.name, cause=str(error))
