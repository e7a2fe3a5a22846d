"""Starts what the slot loop has claimed, and runs and reports each shard's tickets."""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

from farm.board.board import Board
from farm.board.messages import (
    POSSIBLE_HOST_FAULTS,
    Claim,
    Lease,
    Needs,
    OthersBatch,
    Outcome,
    Suspicion,
    Ticket,
)
from farm.errors import FarmError
from farm.journal import Attempt
from farm.settings import Settings
from farm.system.logging import log
from workers.capabilities import Capabilities
from workers.capacity import Capacity, Share
from workers.execute.execution import Abandoned, Execution
from workers.execute.runner import Runner
from workers.keys.context import KeyServices
from workers.keys.kernel_run import KernelRun
from workers.keys.others_batch_runner import OthersBatchRunner
from workers.keys.saver import KeySaver
from workers.keys.shim_calls import ShimCalls
from workers.retries import Retry, next_attempt, suspects
from workers.slot_loop import SHARDS_PER_SLOT, THREADS_BESIDE_SLOTS, SlotLoop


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
        capabilities: Capabilities,
        on_crash: Callable[[BaseException], None],
    ) -> None:
        self.capabilities = capabilities
        # As in `WorkerInfo`.
        self.quarantines: dict[str, str] = {}
        # Of the farm, at each heartbeat of the last lease.
        self.worker_counts = deque([0], maxlen=round(settings.lease / settings.tick))
        self.max_tasks = SHARDS_PER_SLOT * capacity.slots + THREADS_BESIDE_SLOTS
        # Makes another thread call `run` with the claim's token. The daemon sets it.
        self.start_task: Callable[[Claim], None]
        # Set once that works. A notice about tiling keys can wake a worker before Celery has connected.
        self.can_start_tasks = threading.Event()
        self._settings, self._board, self._runner, self._capacity = settings, board, runner, capacity
        self._name, self._on_crash = runner.workplace.worker, on_crash
        self.loop = SlotLoop(self._name, settings, board, capacity, self)
        self._key_services = KeyServices(runner.workplace, self.loop, KeySaver())
        self._shims = ShimCalls(runner.workplace.scratch / "bin")
        self._abort_others_keys = threading.Event()
        # Every leased ticket, by (ticket id, token).
        self._executions: dict[tuple[str, str], Execution] = {}
        # By token.
        self._unstarted: dict[str, _Claimed] = {}

    @property
    def executions(self) -> dict[tuple[str, str], Execution]:
        return dict(self._executions)

    @property
    def is_busy(self) -> bool:
        return bool(self._executions) or self.loop.view.has_others_keys

    def start(self) -> None:
        threading.Thread(target=self._run_loop, name="slots", daemon=True).start()
        if self._settings.socs:
            threading.Thread(target=self._read_inbox, name="inbox", daemon=True).start()

    def wind_down(self) -> None:
        """The worker may be killed at any time now, so no finished tiling key waits to be saved."""
        self.loop.stop_claiming()
        self._key_services.saver.hurry(math.inf)

    def abort_all(self) -> None:
        self._abort_others_keys.set()
        for execution in self.executions.values():
            execution.abort.set()

    def start_shard(self, claim: Claim, share: Share | None) -> None:
        installation = self.capabilities.installation_for(claim.needs)
        for lease in claim.leases:
            execution = Execution(lease.ticket, claim.needs, installation, self._runner.workplace)
            execution.say = partial(self._board.say, lease.ticket.id, claim.token, self._name)
            execution.say_held_up = partial(self._board.say_held_up, lease.ticket.id, claim.token, self._name)
            self._executions[lease.ticket.id, claim.token] = execution
        self._unstarted[claim.token] = _Claimed(claim, share, time.monotonic())
        self.start_task(claim)

    def others_work(self, batch: OthersBatch) -> OthersBatchRunner:
        return OthersBatchRunner(self._key_services, batch, self.capabilities, self._abort_others_keys)

    def run(self, token: str) -> dict[str, int]:
        """The body of the Celery tasks. Returns how many steps were built, and how many were cached."""
        if not (claimed := self._unstarted.pop(token, None)):
            raise ShardFailed("it started so late that its shard had gone back to the board")
        claim, share, claimed_at = claimed
        self._executions[claim.leases[0].ticket.id, token].began = claimed_at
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
            self.loop.wake(beside_slots=share is None)
        return _counts(outcomes)

    def rerun(self, suspicion: Suspicion) -> Outcome | None:
        """Compiles in the next free slot, for no build. Returns None if the toolkit has gone by now."""
        needs = Needs(kind="compile")
        share = Share("", needs, self._settings.default_memory, interactive=False, step=suspicion.ticket.name)
        self.loop.wait_for_slot(share)
        try:
            installation = self.capabilities.installation(suspicion.toolkit)
            return self._runner.run(Execution(suspicion.ticket, needs, installation, self._runner.workplace))
        except Abandoned:
            return None
        finally:
            self.loop.send(partial(self._capacity.release, share))

    def drop_unstarted(self, after_seconds: float) -> None:
        """Frees the slots of tasks that never started, such as revoked ones. Their leases then expire."""
        for token, claimed in list(self._unstarted.items()):
            is_late = time.monotonic() - claimed.at > after_seconds
            if is_late and self._unstarted.pop(token, None) is not None:
                log.warning("task_not_started", task=token)
                self._release(claimed)

    def _run_loop(self) -> None:
        self.can_start_tasks.wait()
        self.loop.run(self._on_crash)

    def _read_inbox(self) -> None:
        while True:
            try:
                if notice := self._board.next_notice(self._name, self._settings.tick):
                    self.loop.send(partial(self.loop.hear, notice))
            except FarmError:
                # The heartbeat reports it.
                time.sleep(self._settings.tick)

    def _release(self, claimed: _Claimed) -> None:
        claim, share, _ = claimed
        for lease in claim.leases:
            self._executions.pop((lease.ticket.id, claim.token), None)
        self.loop.send(partial(self.loop.end_shard, share), wake=False)

    def _run_lease(self, claim: Claim, lease: Lease, share: Share | None) -> Outcome | None:
        """Returns None if no build wants the ticket any more."""
        execution, slot = self._executions[lease.ticket.id, claim.token], share.slot if share else 0
        if lease is not claim.leases[0]:
            # A kernel that was ended while it waited for its keys leaves its shard with no slot.
            if not self.loop.accepting or slot is None:
                raise Abandoned
            if not self._board.begin(lease.ticket.id, claim.token, slot):
                return None
            execution.began = time.monotonic()
            if share:
                self.loop.send(partial(setattr, share, "step", lease.ticket.name), wake=False)
        if share and lease is claim.leases[-1]:
            execution.leave_slot = partial(self.loop.send, partial(self._capacity.release, share))
        if share and claim.needs.kind == "compile":
            mode = self._settings.tiling_keys
            execution.keys = KernelRun(self._key_services, self._shims, mode, execution, claim.token, share)
        try:
            outcome = self._runner.run(execution)
        finally:
            # The two refer to each other, and a batch can be large.
            execution.keys = None
        self._report(outcome, claim, lease)
        return outcome

    def _report(self, outcome: Outcome, claim: Claim, lease: Lease) -> None:
        ticket, toolkit = lease.ticket, claim.needs.tagged("toolkit") or ""
        outcome.build = ticket.build
        if (why := self.quarantines.get(toolkit)) and outcome.fault in POSSIBLE_HOST_FAULTS:
            outcome.fault, outcome.message = (
                "host",
                f"{outcome.message}. Fix this host, which is quarantined: {why}",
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
        elif not self._board.finish(
            ticket.id, claim.token, outcome, suspects(outcome, lease, toolkit, self._name)
        ):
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
