"""Starts the keys that a worker's slots have claimed, and keeps its batches and the board in step."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator
from functools import cache

from farm.board.messages import BatchStatus, Claim, ClaimedKey, OwnBatch
from farm.errors import FarmError
from farm.system.process import Watch
from workers.capabilities import Capabilities
from workers.capacity import Share
from workers.keys.context import KeyServices, TakenKey
from workers.keys.local_batch import LocalBatch
from workers.keys.remote_batch import RemoteBatch


class KeyRunner:
    def __init__(self, services: KeyServices) -> None:
        self.abort = threading.Event()
        self._services, self._board = services, services.board
        # By batch id.
        self._local: dict[str, LocalBatch] = {}
        self._remote: dict[str, RemoteBatch] = {}
        self._remote_lock = threading.Lock()
        # By token.
        self._running: dict[str, ClaimedKey] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    def start(self) -> None:
        threading.Thread(target=self._listen_forever, name="inbox", daemon=True).start()

    @contextlib.contextmanager
    def offering(self, batch: LocalBatch) -> Iterator[None]:
        self._local[batch.name.id] = batch
        try:
            yield
        finally:
            del self._local[batch.name.id]

    def own_batches(self) -> list[OwnBatch]:
        waiting = [(batch.status, batch.for_offer) for batch in self._local.copy().values()]
        waiting.sort(
            key=lambda pair: (pair[0].interactive, pair[1].lacks_slot, pair[0].waiting), reverse=True
        )
        return [batch for status, batch in waiting if status.waiting]

    def start_key(self, claim: Claim, share: Share, capabilities: Capabilities) -> None:
        @cache
        def free_slot() -> None:
            self._services.capacity.release(share)
            self._services.wake()

        assert claim.key
        # The kernel's time limit ends a key that hangs, wherever it runs.
        key = TakenKey(claim.key.index, share.slot, share.memory, Watch(math.inf, self.abort), free_slot)
        self._running[claim.token] = claim.key
        batch = self._batch_for(claim.key, key, capabilities)
        threading.Thread(target=self._run, args=[claim.token, batch, key], name="key", daemon=True).start()

    def _batch_for(
        self, claimed: ClaimedKey, key: TakenKey, capabilities: Capabilities
    ) -> LocalBatch | RemoteBatch | None:
        name = claimed.batch
        if not claimed.blob:
            batch = self._local.get(name.id)
            return batch if batch and batch.accept(key, claimed.waiting) else None
        with self._remote_lock:
            if name.id not in self._remote:
                self._remote[name.id] = RemoteBatch(self._services, name, claimed.blob, capabilities)
            self._remote[name.id].running.add(key.watch)
            return self._remote[name.id]

    def _run(self, token: str, batch: LocalBatch | RemoteBatch | None, key: TakenKey) -> None:
        report = batch.run_key(key) if batch else None
        # A failure is reported first, or this slot could take the next key of the same batch.
        if not (report and report.fault):
            key.free_slot()
        if report or self._running[token].charged_to:
            with contextlib.suppress(FarmError):
                self._board.end_key(token, self._running[token], report)
        key.free_slot()
        if isinstance(batch, RemoteBatch):
            batch.running.remove(key.watch)
        del self._running[token]

    def _listen_forever(self) -> None:
        tick, next_renewal = self._services.settings.tick, 0.0
        while True:
            try:
                if time.monotonic() >= next_renewal:
                    next_renewal = time.monotonic() + tick
                    self._renew()
                self._read_inbox(next_renewal - time.monotonic())
            except FarmError:
                # The heartbeat reports it.
                time.sleep(tick)

    def _read_inbox(self, wait: float) -> None:
        notice = self._board.next_notice(self._services.workplace.worker, wait)
        if notice and notice.what == "look":
            self._services.wake()
        elif notice and (batch := self._local.get(notice.batch)):
            batch.notify(notice)

    def _renew(self) -> None:
        local = [batch for batch in self._local.copy().values() if batch.is_on_board]
        remote = list(self._remote.copy().values())
        if not (local or remote):
            return
        statuses = self._board.renew_keys(
            [batch.renewal() for batch in local], [batch.name for batch in remote], self._running.copy()
        )
        for own in local:
            # If the board has lost the batch, its keys will be offered again as overdue.
            lost = BatchStatus(waiting=0, interactive=own.status.interactive)
            own.note_status(statuses.get(own.name.id, lost))
        for other in remote:
            if other.name.id not in statuses:
                self._drop(other)
        self._services.wake()

    def _drop(self, batch: RemoteBatch) -> None:
        """Stops its keys. The next renewal finds none running, and removes its sandbox."""
        with self._remote_lock:
            running = batch.running.copy()
            if not running:
                del self._remote[batch.name.id]
        for watch in running:
            watch.stopped = True
        self._services.workplace.supervisor.enforce()
        if not running:
            batch.remove()
