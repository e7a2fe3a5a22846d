"""Which failures deserve another attempt, and which prove that a host is at fault."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from farm.board.messages import Claim, Lease, Needs, Outcome, Quarantine, WorkerInfo

MAX_ATTEMPTS = 3
# Faults that could be the source's or the host's. Another host decides which.
SUSPECT = ("unexplained", "unloadable")


class Retry(NamedTuple):
    needs: Needs
    memory: int


def next_attempt(
    outcome: Outcome, claim: Claim, lease: Lease, me: str, roster: Callable[[], Sequence[WorkerInfo]]
) -> Retry | None:
    fault, earlier = outcome.fault, [attempt.fault for attempt in lease.attempts]
    needs = claim.needs.model_copy(update={"avoid": tuple(sorted({*claim.needs.avoid, me}))})

    def another_host() -> bool:
        return any(worker.name not in needs.avoid and needs.met_by(worker) for worker in roster())

    if fault == "killed" and earlier.count(fault) + 1 < MAX_ATTEMPTS:
        return Retry(needs, 2 * max(claim.memory, outcome.memory))
    if fault == "damaged" and earlier.count(fault) + 1 < MAX_ATTEMPTS:
        return Retry(needs, claim.memory)
    if fault in ("host", "store") and earlier.count(fault) + 1 < MAX_ATTEMPTS and another_host():
        return Retry(needs, claim.memory)
    if fault in SUSPECT and not set(SUSPECT) & set(earlier) and another_host():
        return Retry(needs, claim.memory)
    return None


def hosts_proved_faulty(outcome: Outcome, lease: Lease, me: str) -> dict[str, Quarantine]:
    """The other workers on which an action failed suspiciously, now that it has succeeded here."""
    rerun = lease.ticket.model_copy(update={"cache": "off"})
    return {
        attempt.worker: Quarantine(
            ticket=rerun, message=f"{rerun.name} built on {me}, but here {attempt.message}"
        )
        for attempt in lease.attempts
        if outcome.result and attempt.fault in SUSPECT and attempt.worker != me
    }
