"""Decides what a finished program's status, log and files mean."""

import signal
from pathlib import Path

from farm.board.messages import Fault
from farm.cann.compiler.log import read_log
from farm.cann.compiler.outputs import kernel_problem
from farm.system.process import Ended

Verdict = tuple[Fault, str] | None
# How a shell reports a child that died of SIGKILL.
KILLED_STATUS = 128 + signal.SIGKILL


def judge_compile(ended: Ended, log: str, output: Path, kernel: str, *, disk_is_full: bool) -> Verdict:
    """The exit status proves nothing: the compiler often exits 0 having built nothing, or the wrong thing."""
    findings = read_log(log)
    if ended.timed_out:
        return "timeout", _timed_out(ended)
    if findings.unloadable:
        return "unloadable", "the host cannot load the tiling library"
    problem = f"asc_opc {_ending(ended)}" if ended.status else kernel_problem(output, kernel)
    if problem is None:
        return None
    if findings.disk_full or (disk_is_full and not findings.diagnostic):
        return "host", "the scratch disk is full"
    if ended.status < 0 or ended.status == KILLED_STATUS:
        return "killed", problem
    if findings.killed:
        return "killed", f"a child of asc_opc was killed: {findings.killed}"
    if findings.diagnostic:
        return "source", findings.diagnostic
    return "unexplained", problem if ended.status else f"asc_opc exited 0, but {problem}"


def judge_job(ended: Ended, *, disk_is_full: bool) -> Verdict:
    if ended.timed_out:
        return "timeout", _timed_out(ended)
    if not ended.status:
        return None
    if disk_is_full:
        return "host", "the scratch disk is full"
    # Any other signal is the job's own crash.
    killed = ended.status in (-signal.SIGKILL, KILLED_STATUS)
    return "killed" if killed else "source", f"the command {_ending(ended)}"


def _timed_out(ended: Ended) -> str:
    return f"timed out, and was stopped after {ended.seconds:.0f} s"


def _ending(ended: Ended) -> str:
    if ended.status < 0:
        return f"died of signal {-ended.status} ({signal.strsignal(-ended.status)})"
    return f"exited {ended.status}"
