"""Fills a woken worker's slots with shards and tiling keys, and runs and reports each shard's tickets."""

import contextlib
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

from farm.board.board import Board
from farm.board.messages import POSSIBLE_HOST_FAULTS, Claim, Lease, Needs, NeedsRoom, Offer, Outcome, Ticket
from farm.errors import FarmError
from farm.journal import Attempt
from farm.settings import Settings
from farm.system.logging import log
from workers.capabilities import Capabilities
from workers.capacity import Capacity, Share
from workers.execute.execution import Abandoned, Execution
from workers.execute.runner import Runner
from workers.keys.context import KeyServices
from workers.keys.jobserver import POLL_SECONDS
from workers.keys.kernel import TilingKeys
from workers.keys.saver import KeySaver
from workers.retries import Retry, next_attempt, suspects

# Output-json tasks take milliseconds, so they run beside the slots and never wait for a compile.
THREADS_BESIDE_SLOTS = 2
# A kernel that waits for its keys has no slot, but it still has a thread, a process and a sandbox.
SHARDS_PER_SLOT = 4


class ShardFailed(Exception):
    """Some step of a shard has no result. The board knows already; this tells Celery's events."""


class _Claimed(NamedTuple):
    claim: Claim
    # None beside the slots.
    share: Share | None
    at: float


class Slots:
    def __init__(
        self,
        settings: Settings,
        board: Board,
        runner: Runner,
        capacity: Capacity,
        on_crash: Callable[[BaseException], None],
    ) -> None:
        self.capabilities = Capabilities({}, None, [])
        self.accepting = False
        # The reason, while it lasts.
        self.quarantine = ""
        # Of the farm, at each heartbeat of the last lease.
        self.worker_counts = deque([0], maxlen=round(settings.lease / settings.tick))
        self.max_tasks = SHARDS_PER_SLOT * capacity.slots + THREADS_BESIDE_SLOTS
        # Makes another thread call `run` with the claim's token. The daemon sets it.
        self.start_task: Callable[[Claim], None]
        # Set once that works. A notice about tiling keys can wake a worker before Celery has connected.
        self.can_start_tasks = threading.Event()
        self._settings, self._board, self._runner, self._capacity = settings, board, runner, capacity
        self._name, self._on_crash = runner.workplace.worker, on_crash
        saver = KeySaver(runner.workplace.store, capacity.slots)
        self._tiling_keys = TilingKeys(
            KeyServices(settings, board, runner.workplace, capacity, saver, self.wake)
        )
        # Every leased ticket, by (ticket id, token).
        self._executions: dict[tuple[str, str], Execution] = {}
        self._claiming = threading.Lock()
        self._woken = threading.Event()
        # Whether a claim may find work: under True, work that runs beside the slots; under False, in them.
        self._may_have_work = {True: False, False: False}
        # The tokens of the claimed shards, divided in the same way.
        self._shards: dict[bool, set[str]] = {True: set(), False: set()}
        # What the last claim has said, and when.
        self._needs_room: NeedsRoom | None = None
        self._last_claim = 0.0
        # By token.
        self._unstarted: dict[str, _Claimed] = {}

    @property
    def executions(self) -> dict[tuple[str, str], Execution]:
        return dict(self._executions)

    @property
    def is_busy(self) -> bool:
        return bool(self._executions) or self._tiling_keys.runner.is_busy

    def start(self) -> None:
        threading.Thread(target=self._fill_forever, name="slots", daemon=True).start()
        if self._settings.socs:
            self._tiling_keys.runner.start()

    def stop_claiming(self) -> None:
        """Returns once no claim is on its way. From then on, it takes only the keys of its own kernels."""
        self.accepting = False
        with self._claiming:
            pass

    def abort_all(self) -> None:
        self._tiling_keys.runner.abort.set()
        for execution in self.executions.values():
            execution.abort.set()

    def wake(self, *, beside_slots: bool = False) -> None:
        """Makes the worker claim work until none fits. Waking it twice, or for nothing, is harmless."""
        self._may_have_work[beside_slots] = True
        self._woken.set()

    def run(self, token: str) -> dict[str, int]:
        """The body of the Celery tasks. Returns how many steps were built, and how many were cached."""
        if not (claimed := self._unstarted.pop(token, None)):
            raise ShardFailed("it started so late that its shard had gone back to the board")
        claim, share, _ = claimed
        outcomes: dict[Ticket, Outcome | None] = dict.fromkeys(lease.ticket for lease in claim.leases)
        goes_on = False
        with self._handling_errors():
            abandoned = 0
            for lease in claim.leases:
                try:
                    outcomes[lease.ticket] = self._run_lease(claim, lease, share)
                except Abandoned:
                    log.info("step_handed_back", name=lease.ticket.name)
                    self._board.hand_back(lease.ticket.id, token)
                    abandoned += 1
                finally:
                    del self._executions[lease.ticket.id, token]
            # Otherwise the slot would take the same work again at once.
            goes_on = not abandoned
        self._release(claimed)
        if goes_on:
            self.wake(beside_slots=share is None)
        return _counts(outcomes)

    def rerun(self, ticket: Ticket) -> Outcome | None:
        """Compiles in the next free slot, for no build. Returns None if the toolkit is another by now."""
        needs = Needs(kind="compile")
        share = self._capacity.wait_for_slot(
            Share(0, needs, self._settings.default_memory, interactive=False)
        )
        try:
            return self._runner.run(Execution(ticket, needs, self.capabilities, self._runner.workplace))
        except Abandoned:
            return None
        finally:
            self._capacity.release(share)
            self.wake()

    def drop_unstarted(self, after_seconds: float) -> None:
        """Frees the slots of tasks that never started, such as revoked ones. Their leases then expire."""
        for token, claimed in list(self._unstarted.items()):
            is_late = time.monotonic() - claimed.at > after_seconds
            if is_late and self._unstarted.pop(token, None) is not None:
                log.warning("task_not_started", task=token)
                self._release(claimed)

    def _fill_forever(self) -> None:
        """One thread hands out all slots, so none is given twice, and a silent Redis holds up no other."""
        jobservers = self._tiling_keys.jobservers
        self.can_start_tasks.wait()
        while True:
            self._woken.wait(POLL_SECONDS if jobservers else self._settings.tick)
            self._woken.clear()
            # The work that needed room may have been cancelled, and nothing would say so.
            is_outdated = time.monotonic() > self._last_claim + self._settings.tick
            if jobservers.collect() or (jobservers and self._needs_room and is_outdated):
                self._may_have_work[False] = True
            for beside_slots in (True, False):
                with self._handling_errors():
                    if self._fill_one(beside_slots=beside_slots):
                        self.wake(beside_slots=beside_slots)
            if jobservers and not self._woken.is_set():
                jobservers.offer(self._needs_room)

    def _fill_one(self, *, beside_slots: bool) -> bool:
        if may_have_work := self._may_have_work[beside_slots]:
            self._may_have_work[beside_slots] = False
        with self._claiming:
            offer = self.offer(beside_slots=beside_slots)
            if not beside_slots and self._capacity.return_slot(offer):
                return True
            if not (may_have_work and offer.slots):
                return False
            takes_nothing = offer.only_own and not offer.own_batches
            answer = None if takes_nothing else self._board.claim(offer, str(uuid.uuid4()))
            if not beside_slots:
                self._needs_room = answer if isinstance(answer, NeedsRoom) else None
                self._last_claim = time.monotonic()
            if isinstance(answer, Claim):
                self._start(answer, offer)
            return isinstance(answer, Claim)

    def offer(self, *, beside_slots: bool) -> Offer:
        shards = len(self._shards[beside_slots])
        if beside_slots:
            free = THREADS_BESIDE_SLOTS - shards
            return Offer(worker=self._name, beside_slots=True, slots=free, only_own=not self.accepting)
        offer = self._capacity.offer(self._name)
        offer.worker_grace = self._settings.worker_grace
        offer.only_own = not self.accepting or shards >= SHARDS_PER_SLOT * self._capacity.slots
        offer.own_batches = self._tiling_keys.runner.own_batches() if offer.slots else []
        offer.takes_others_keys = self._settings.tiling_keys == "farm"
        return offer

    def _start(self, claim: Claim, offer: Offer) -> None:
        share = run_with_keys = None
        if not offer.beside_slots:
            share = self._capacity.take(Share(offer.slot, claim.needs, claim.memory, claim.interactive))
            if claim.key:
                self._tiling_keys.runner.start_key(claim, share, self.capabilities)
                return
            run_with_keys = partial(self._tiling_keys.run_kernel, claim.token, share)
        for lease in claim.leases:
            self._executions[lease.ticket.id, claim.token] = Execution(
                lease.ticket,
                claim.needs,
                self.capabilities,
                self._runner.workplace,
                run_with_keys,
                say=partial(self._board.say, lease.ticket.id, claim.token, self._name),
            )
        self._shards[offer.beside_slots].add(claim.token)
        self._unstarted[claim.token] = _Claimed(claim, share, time.monotonic())
        self.start_task(claim)

    def _release(self, claimed: _Claimed) -> None:
        claim, share, _ = claimed
        for lease in claim.leases:
            self._executions.pop((lease.ticket.id, claim.token), None)
        if share:
            self._capacity.release(share)
        self._shards[share is None].remove(claim.token)

    def _run_lease(self, claim: Claim, lease: Lease, share: Share | None) -> Outcome | None:
        """Returns None if no build wants the ticket any more."""
        if lease is not claim.leases[0]:
            # A kernel that has failed while it waited for its keys leaves its shard with no slot.
            if not self.accepting or (share and not share.has_slot.is_set()):
                raise Abandoned
            if not self._board.begin(lease.ticket.id, claim.token, share.slot if share else 0):
                return None
        outcome = self._runner.run(self._executions[lease.ticket.id, claim.token])
        self._report(outcome, claim, lease)
        return outcome

    def _report(self, outcome: Outcome, claim: Claim, lease: Lease) -> None:
        ticket = lease.ticket
        if self.quarantine and outcome.fault in POSSIBLE_HOST_FAULTS:
            outcome.fault, outcome.message = (
                "host",
                f"{outcome.message}. Fix this host, which is {self.quarantine}",
            )
        if outcome.fault and (retry := self._next_attempt(outcome, claim, lease)):
            log.warning("step_retried", name=ticket.name, fault=outcome.fault, cause=outcome.message)
            attempt = Attempt(
                worker=self._name,
                fault=outcome.fault,
                message=outcome.message,
                seconds=outcome.seconds,
                slot_uses=outcome.slot_uses,
            )
            self._board.retry(ticket.id, claim.token, attempt, *retry)
        elif not self._board.finish(ticket.id, claim.token, outcome, suspects(outcome, lease, self._name)):
            log.info("result_too_late", name=ticket.name)
        elif outcome.result:
            log.info("step_built", name=ticket.name, seconds=outcome.result.seconds, cached=outcome.reused)
        else:
            log.info("step_failed", name=ticket.name, fault=outcome.fault, cause=outcome.message)

    def _next_attempt(self, outcome: Outcome, claim: Claim, lease: Lease) -> Retry | None:
        """A worker that has only just dropped out, as when Redis has evicted its entry, is waited for."""
        while True:
            roster = cache(self._board.workers)
            retry = next_attempt(outcome, claim, lease, self._name, roster)
            if (
                retry
                or outcome.fault not in POSSIBLE_HOST_FAULTS
                or len(roster()) >= max(self.worker_counts.copy())
            ):
                return retry
            time.sleep(self._settings.tick)

    @contextlib.contextmanager
    def _handling_errors(self) -> Iterator[None]:
        try:
            yield
        except FarmError as error:
            # Its leases are no longer renewed, so the board will offer the work again.
            log.warning("slot_gave_up", cause=str(error))
        except Exception as error:
            # Celery would only log it, and the board would offer the same work to the same fault again.
            self._on_crash(error)


def _counts(outcomes: dict[Ticket, Outcome | None]) -> dict[str, int]:
    failures = [
        f"{ticket.name}: {outcome.message if outcome else 'it was not run, or went back to the board'}"
        for ticket, outcome in outcomes.items()
        if not (outcome and outcome.result)
    ]
    if failures:
        raise ShardFailed("; ".join(failures))
    cached = sum(outcome.reused for outcome in outcomes.values() if outcome)
    return {"built": len(outcomes) - cached, "cached": cached}
