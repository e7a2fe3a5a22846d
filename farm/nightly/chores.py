"""What a nightly does on its own host, recorded as steps so that every report shows it."""

import contextlib
import time
from collections.abc import Iterator

from farm.errors import InputError
from farm.journal import StepRecord
from farm.system.commands import CommandFailed

HOST = "coordinator"


def chore(verb: str, scope: str) -> StepRecord:
    """It gets its number when it joins the journal."""
    return StepRecord(number=0, kind="job", name=f"{verb} {scope}", target=verb, scope=scope, state="not_run")


@contextlib.contextmanager
def doing(step: StepRecord) -> Iterator[None]:
    """Bad input fails this step, and the night goes on."""
    step.worker, step.started, start = HOST, time.time(), time.monotonic()
    try:
        yield
        step.state = "built"
    except CommandFailed as error:
        step.state = "timed_out" if error.timed_out else "failed"
        step.message, step.diagnostics = str(error), error.tail
    except InputError as error:
        step.state, step.message = "failed", str(error)
    finally:
        step.seconds = round(time.monotonic() - start, 3)
