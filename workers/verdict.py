"""Decides what a finished program's status, log and files mean."""

import signal

from farm.board.messages import Fault
from farm.system.process import Ended

FaultFound = tuple[Fault, str] | None
# How a shell reports a child that died of SIGKILL.
KILLED_STATUS = 128 + signal.SIGKILL


def _timed_out(ended: Ended) -> str:
    return f"timed out, and was stopped after {ended.seconds:.0f} s"


def _ending(ended: Ended) -> str:
    if ended.status < 0:
        return f"died of signal {-ended.status} ({signal.strsignal(-ended.status)})"
    return f"exited {ended.status}"
