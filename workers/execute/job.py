"""Runs one job: its fingerprint, then its command on the cores and devices that it holds alone."""

import glob
import os
import signal
from collections.abc import Sequence
from pathlib import Path

from farm.action import DEVICE, Action, Result, digest_of
from farm.system import host
from farm.system.process import Ended
from workers.execute.execution import Execution, Executor, Failed, log_path
from workers.execute.host_locks import ResourceRequest, holding
from workers.execute.sandbox import Sandbox
from workers.verdict import KILLED_STATUS, FaultFound, _ending, _timed_out


class JobRun:
    def __init__(self, executor: Executor, run: Execution, sandbox: Sandbox) -> None:
        self._executor, self._run, self._sandbox = executor, run, sandbox
        executor.fill(sandbox, writable=True)
        # What one job left in a shared home would reach the next, unseen by its key.
        home = sandbox.root.with_name("home")
        home.mkdir()
        self._command = executor.command(run, sandbox, home)

    def fingerprinted(self) -> Action:
        """The action under which the result is cached. Both streams count: `gcc -v` uses only stderr."""
        sandbox, action = self._sandbox, self._sandbox.action
        if not action.fingerprint:
            return action
        command = self._command._replace(args=list(map(sandbox.expand, action.fingerprint)))
        self._accept(self._executor.execute(self._run, sandbox, command), "fingerprint: ")
        text = sandbox.anonymise(log_path(sandbox).read_text("utf-8", "backslashreplace"))
        self._run.log = ""
        return action.with_note("fingerprint", digest_of(f"{os.uname().machine}\n{text}".encode()))

    def execute(self, devices: Sequence[str], device_variable: str) -> Result:
        run, plain = self._run, self._command
        device_request = ResourceRequest("device", devices, run.needs.devices)
        core_request = ResourceRequest("core", list(map(str, host.allowed_cores())), run.needs.cores)
        # Every worker takes devices before cores, so no two wait for each other.
        with holding(device_request, run.abort) as own_devices, holding(core_request, run.abort) as own_cores:
            ids = ",".join(own_devices)
            env = {name: value.replace(DEVICE, ids) for name, value in plain.env.items()}
            command = plain._replace(
                args=[arg.replace(DEVICE, ids) for arg in plain.args],
                env=env | ({device_variable: ids} if ids else {}),
                cores=list(map(int, own_cores)),
                locks=[*own_devices.values(), *own_cores.values()],
            )
            self._accept(self._executor.execute(run, self._sandbox, command))
        paths = {path for pattern in self._sandbox.action.outputs for path in self._outputs(pattern)}
        return self._executor.keep(run, self._sandbox.read(sorted(paths)))

    def _accept(self, ended: Ended, prefix: str = "") -> None:
        if found := judge_job(ended, disk_is_full=self._executor.disk_is_full()):
            raise Failed(found[0], prefix + found[1])

    def _outputs(self, pattern: str) -> list[Path]:
        if paths := self._sandbox.matching(pattern):
            return paths
        message, cwd = f"the output pattern {pattern!r} matched no file", self._sandbox.action.cwd
        if cwd and self._sandbox.matching(meant := f"{glob.escape(cwd)}/{pattern}"):
            message += f". Outputs start at the sandbox, not at cwd: {meant!r} would match"
        raise Failed("source", message)


def judge_job(ended: Ended, *, disk_is_full: bool) -> FaultFound:
    if ended.timed_out:
        return "timeout", _timed_out(ended)
    if not ended.status:
        return None
    if disk_is_full:
        return "host", "the scratch disk is full"
    # Any other signal is the job's own crash.
    killed = ended.status in (-signal.SIGKILL, KILLED_STATUS)
    return "killed" if killed else "source", f"the command {_ending(ended)}"
