"""What a woken slot does: claim a shard, run its tickets, report each, and claim again while work fits."""

import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import NamedTuple

from farm.board.board import Board
from farm.board.messages import Claim, Lease, Offer, Outcome, Ticket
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


class ShardFailed(Exception):
    """Some step of a shard has no result. The board knows already; this tells Celery's events."""


class _Claimed(NamedTuple):
    claim: Claim
    offer: Offer
    at: float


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
        self.max_tasks = capacity.slots + THREADS_BESIDE_SLOTS
        # Makes another thread call `run` with the claim's token. The daemon sets it.
        self.start_task: Callable[[Claim], None]
        self._name = name
        self._board = board
        self._runner = runner
        self._capacity = capacity
        self._on_room = on_room
        self._on_crash = on_crash
        # Every leased ticket, by (ticket id, token).
        self._executions: dict[tuple[str, str], Execution] = {}
        self._claiming = threading.Lock()
        # By token.
        self._unstarted: dict[str, _Claimed] = {}
        # By whether they are beside the slots.
        self._awake = {
            True: threading.Semaphore(THREADS_BESIDE_SLOTS),
            False: threading.Semaphore(capacity.slots),
        }

    @property
    def executions(self) -> dict[tuple[str, str], Execution]:
        return dict(self._executions)

    def stop_claiming(self) -> None:
        """Returns once no claim is on its way, so that `executions` is complete."""
        # First, or every slot that queues for the lock would wait out its own claim on a silent Redis.
        self.accepting = False
        with self._claiming:
            pass

    def wake(self, *, beside_slots: bool) -> None:
        """Claims a shard, and starts its task. Waking a slot twice, or for nothing, is harmless."""
        # A claim on a silent Redis holds its caller for seconds, and that may be Celery's own thread.
        # So a wake-up too many must not wait its turn.
        if not self._awake[beside_slots].acquire(blocking=False):
            return
        claimed = None
        with self._handling_errors():
            if claimed := self._claim(beside_slots=beside_slots):
                self.start_task(claimed.claim)
        if not claimed:
            self._awake[beside_slots].release()

    def run(self, token: str) -> dict[str, int]:
        """The body of the Celery tasks. Returns how many steps were built, and how many were cached."""
        if not (claimed := self._unstarted.pop(token, None)):
            raise ShardFailed("it started so late that its shard had gone back to the board")
        claim, offer, _ = claimed
        outcomes: dict[Ticket, Outcome | None] = dict.fromkeys(lease.ticket for lease in claim.leases)
        goes_on = False
        with self._handling_errors():
            abandoned = 0
            for lease in claim.leases:
                try:
                    outcomes[lease.ticket] = self._run_lease(claim, lease, offer.slot)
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
            self.wake(beside_slots=offer.beside_slots)
        return _counts(outcomes)

    def drop_unstarted(self, after_seconds: float) -> None:
        """Frees the slots of tasks that never started, such as revoked ones. Their leases then expire."""
        for token, claimed in list(self._unstarted.items()):
            is_late = time.monotonic() - claimed.at > after_seconds
            if is_late and self._unstarted.pop(token, None) is not None:
                log.warning("task_not_started", task=token)
                self._release(claimed)

    def _claim(self, *, beside_slots: bool) -> _Claimed | None:
        with self._claiming:
            offer = (
                Offer(worker=self._name, beside_slots=True)
                if beside_slots
                else self._capacity.offer(self._name)
            )
            claim = self._board.claim(offer, str(uuid.uuid4())) if self.accepting and offer.slots else None
            if claim is None:
                return None
            for lease in claim.leases:
                execution = Execution(lease.ticket, claim.needs, self.capabilities, self._runner.workplace)
                self._executions[lease.ticket.id, claim.token] = execution
            if not beside_slots:
                self._capacity.take(offer.slot, claim)
            claimed = self._unstarted[claim.token] = _Claimed(claim, offer, time.monotonic())
        if offer.slots > 1:
            self._on_room()
        return claimed

    def _release(self, claimed: _Claimed) -> None:
        claim, offer, _ = claimed
        for lease in claim.leases:
            self._executions.pop((lease.ticket.id, claim.token), None)
        if not offer.beside_slots:
            self._capacity.release(offer.slot)
        self._awake[offer.beside_slots].release()

    def _run_lease(self, claim: Claim, lease: Lease, slot: int) -> Outcome | None:
        """Returns None if no build wants the ticket any more."""
        if lease is not claim.leases[0]:
            if not self.accepting:
                raise Abandoned
            if not self._board.begin(lease.ticket.id, claim.token, slot):
                return None
        outcome = self._runner.run(self._executions[lease.ticket.id, claim.token])
        self._report(outcome, claim, lease)
        return outcome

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
