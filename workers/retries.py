"""Which failures deserve another attempt, and which cast suspicion on a host."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from farm.board.messages import (
    POSSIBLE_HOST_FAULTS,
    Claim,
    Lease,
    Needs,
    Outcome,
    Suspicion,
    Ticket,
    WorkerInfo,
)
from farm.cann.compiler.log import is_about_a_system_header
from farm.journal import without_key_note

MAX_ATTEMPTS = 3
RERUN_MARGIN_SECONDS = 30


class Retry(NamedTuple):
    needs: Needs
    memory: int


def next_attempt(
    outcome: Outcome, claim: Claim, lease: Lease, me: str, roster: Callable[[], Sequence[WorkerInfo]]
) -> Retry | None:
    fault = outcome.fault
    alike = [
        old
        for old in lease.attempts
        if old.fault in (POSSIBLE_HOST_FAULTS if fault in POSSIBLE_HOST_FAULTS else (fault,))
    ]
    if len(alike) + 1 >= MAX_ATTEMPTS:
        return None
    untried = claim.needs.model_copy(update={"avoid": tuple(sorted({*claim.needs.avoid, me}))})
    elsewhere = claim.needs.model_copy(update={"avoid": (me,)})

    def has_host(needs: Needs) -> bool:
        others = [
            w
            for w in roster()
            if w.name not in needs.avoid and needs.met_by(w) and not needs.is_quarantined_on(w)
        ]
        return any(w.busy < w.slots or not _is_likely_a_typo(fault, outcome.message) for w in others)

    if fault == "killed":
        return Retry(untried, 2 * max(claim.memory, outcome.memory))
    if fault == "damaged" or (fault in ("host", "store", *POSSIBLE_HOST_FAULTS) and has_host(untried)):
        return Retry(untried, claim.memory)
    # Failures that differ do not confirm each other: one may have been chance, and the other its host's.
    is_confirmed = without_key_note(outcome.message) in (without_key_note(old.message) for old in alike)
    if fault not in POSSIBLE_HOST_FAULTS or is_confirmed or not alike:
        return None
    if fault == "unexplained" and alike[0].fault != fault:
        return Retry(claim.needs, claim.memory)
    return Retry(elsewhere, claim.memory) if has_host(elsewhere) else None


def suspects(outcome: Outcome, lease: Lease, toolkit: str, me: str) -> dict[str, Suspicion]:
    """The other workers whose attempts or tiling keys failed suspiciously, now that it has succeeded here."""
    ticket = lease.ticket
    refused = f"{ticket.name} built on {me}, but not with the tiling keys that were compiled here"
    return {
        worker: Suspicion(ticket=_rerun(ticket, outcome.seconds), toolkit=toolkit, message=refused)
        for worker in outcome.refused_keys_of
    } | {
        attempt.worker: Suspicion(
            ticket=_rerun(ticket, attempt.seconds),
            toolkit=toolkit,
            message=f"{ticket.name} built on {me}, but here {attempt.message}",
        )
        for attempt in lease.attempts
        if outcome.result and attempt.fault in POSSIBLE_HOST_FAULTS and attempt.worker != me
        if not _is_likely_a_typo(attempt.fault, attempt.message)
    }


def _is_likely_a_typo(fault: str | None, message: str) -> bool:
    """That is not worth a wait for a busy host. And if one host has the file, it is the odd one."""
    return fault == "header" and not is_about_a_system_header(message)


def _rerun(ticket: Ticket, seconds: float) -> Ticket:
    """It holds a slot, so it is stopped once it has got well past the point of the failure."""
    timeout = min(ticket.timeout, 2 * seconds + RERUN_MARGIN_SECONDS)
    return ticket.model_copy(update={"cache": "off", "timeout": timeout})
