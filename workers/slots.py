"""What a woken slot does: claim a shard, run its tickets, report each, and go on while work fits."""

import secrets
import threading
from collections.abc import Callable, Iterable

from farm.board.board import Board
from farm.board.messages import Claim, Lease, Offer, Outcome
from farm.errors import FarmError
from farm.journal import Attempt
from farm.system.logging import log
from workers.capabilities import Capabilities
from workers.capacity import Capacity
from workers.execute.execution import Abandoned, Execution
from workers.execute.runner import Runner
from workers.retries import hosts_proved_faulty, next_attempt

# Output-json tasks take milliseconds, so they run beside the slots and never wait for a compile.
THREADS_BESIDE_SLOTS = 2


class Slots:
    def __init__(
        self,
        name: str,
        board: Board,
        runner: Runner,
        capacity: Capacity,
        on_room: Callable[[], None],
        on_crash: Callable[[BaseException], None],
    ) -> None:
        self.capabilities = Capabilities({}, None, [])
        self.accepting = False
        self._name = name
        self._board = board
        self._runner = runner
        self._capacity = capacity
        self._on_room = on_room
        self._on_crash = on_crash
        # Every leased ticket, by (ticket id, token).
        self._runs: dict[tuple[str, str], Execution] = {}
        self._claiming = threading.Lock()
        self._light = threading.Semaphore(THREADS_BESIDE_SLOTS)
        self._heavy = threading.Semaphore(capacity.slots)

    @property
    def runs(self) -> dict[tuple[str, str], Execution]:
        return dict(self._runs)

    def stop_claiming(self) -> None:
        """Returns once no claim is on its way, so that `runs` is complete."""
        # First, or every slot that queues for the lock would wait out its own claim on a silent Redis.
        self.accepting = False
        with self._claiming:
            pass

    def work(self, *, beside_slots: bool) -> None:
        """The body of the Celery tasks. Waking a slot twice, or for nothing, is harmless."""
        awake = self._light if beside_slots else self._heavy
        # A task too many must not wait its turn to claim, or such tasks could fill Celery's pool.
        if not awake.acquire(blocking=False):
            return
        try:
            while self._claim_and_run(beside_slots=beside_slots):
                pass
        except FarmError as error:
            # Its leases are no longer renewed, so the board will offer the work again.
            log.warning("slot_gave_up", cause=str(error))
        except Exception as error:
            # Celery would only log it, and the board would offer the same work to the same fault again.
            self._on_crash(error)
        finally:
            awake.release()

    def _claim_and_run(self, *, beside_slots: bool) -> bool:
        with self._claiming:
            offer = (
                Offer(worker=self._name, beside_slots=True)
                if beside_slots
                else self._capacity.offer(self._name)
            )
            claim = self._board.claim(offer, secrets.token_hex(8)) if self.accepting and offer.slots else None
            if claim is None:
                return False
            for lease in claim.leases:
                run = Execution(lease.ticket, claim.needs, self.capabilities, threading.Event())
                self._runs[lease.ticket.id, claim.token] = run
            if not beside_slots:
                self._capacity.take(offer.slot, claim)
        if offer.slots > 1:
            self._on_room()
        try:
            return all([self._run_lease(claim, lease, offer.slot) for lease in claim.leases])  # noqa: C419
        finally:
            self._forget(claim.token, claim.leases)
            if not beside_slots:
                self._capacity.release(offer.slot)

    def _run_lease(self, claim: Claim, lease: Lease, slot: int) -> bool:
        """False if the slot should rest until it is woken again."""
        ticket, run = lease.ticket, self._runs[lease.ticket.id, claim.token]
        try:
            if lease is not claim.leases[0]:
                if not self.accepting:
                    raise Abandoned
                if not self._board.begin(ticket.id, claim.token, slot):
                    return True
            self._report(self._runner.run(run), claim, lease)
        except Abandoned:
            log.info("step_handed_back", name=ticket.name)
            self._board.hand_back(ticket.id, claim.token)
            return False
        finally:
            self._forget(claim.token, [lease])
        return True

    def _report(self, outcome: Outcome, claim: Claim, lease: Lease) -> None:
        ticket = lease.ticket
        if outcome.fault and (retry := next_attempt(outcome, claim, lease, self._name, self._board.workers)):
            log.warning("step_retried", name=ticket.name, fault=outcome.fault, cause=outcome.message)
            attempt = Attempt(worker=self._name, fault=outcome.fault, message=outcome.message)
            self._board.retry(ticket.id, claim.token, attempt, *retry)
        elif not self._board.finish(
            ticket.id, claim.token, outcome, hosts_proved_faulty(outcome, lease, self._name)
        ):
            log.info("result_too_late", name=ticket.name)
        elif outcome.result:
            log.info("step_built", name=ticket.name, seconds=outcome.result.seconds, cached=outcome.reused)
        else:
            log.info("step_failed", name=ticket.name, fault=outcome.fault, cause=outcome.message)

    def _forget(self, token: str, leases: Iterable[Lease]) -> None:
        for lease in leases:
            self._runs.pop((lease.ticket.id, token), None)
