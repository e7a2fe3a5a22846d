"""Whose fault an unsuccessful run was, and how to tell the user."""

from farm.board.messages import Fault, Outcome
from farm.journal import StepRecord, StepState

_OWN_FAULTS: dict[Fault | None, StepState] = {
    "source": "failed",
    "unexplained": "failed",
    "timeout": "timed_out",
}


def state_after(outcome: Outcome) -> StepState:
    return _OWN_FAULTS.get(outcome.fault, "error")


def describe_failure(record: StepRecord, outcome: Outcome) -> str:
    attempts = record.attempts
    if outcome.fault == "lost":
        hosts = ", ".join(attempt.worker for attempt in attempts if attempt.fault == "lost")
        return f"lost its lease three times in a row, on {hosts}. It may be bringing those hosts down."
    if outcome.fault == "missing":
        return f"{record.worker} cannot find its inputs. Give workers and submitters the same FARM_STORE."
    message = outcome.message
    if outcome.fault not in _OWN_FAULTS or attempts:
        message = f"on {record.worker}, {message}"
    if outcome.fault == "damaged":
        message += ". Check whether the step writes to it, or something cleans the scratch folder."
    return "; then ".join([*(f"on {attempt.worker}, {attempt.message}" for attempt in attempts), message])
