"""Runs one job: its fingerprint, then its command on the cores and devices that it holds alone."""

import glob
import os
import signal
from collections.abc import Sequence
from pathlib import Path

from farm.action import DEVICE, Action, Result, digest_of
from farm.board.messages import Fault
from farm.system import host
from farm.system.process import Ended
from workers.execute.execution import KILLED_STATUS, Execution, log_path
from workers.execute.host_locks import ResourceRequest, holding
from workers.execute.sandbox import Failed, Sandbox


class JobRun:
    def __init__(self, execution: Execution, sandbox: Sandbox) -> None:
        self._execution, self._sandbox = execution, sandbox
        execution.fill(sandbox, writable=True)
        # What one job left in a shared home would reach the next, unseen by its key.
        home = sandbox.root.with_name("home")
        home.mkdir()
        self._command = execution.workplace.command(sandbox, execution.capabilities, home)

    def fingerprinted(self) -> Action:
        """The action under which the result is cached. Both streams count: `gcc -v` uses only stderr."""
        sandbox, action = self._sandbox, self._sandbox.action
        if not action.fingerprint:
            return action
        command = self._command._replace(args=list(map(sandbox.expand, action.fingerprint)))
        self._accept(self._execution.run(sandbox, command), "fingerprint: ")
        text = sandbox.anonymise(log_path(sandbox).read_text("utf-8", "backslashreplace"))
        self._execution.log = ""
        return action.with_note("fingerprint", digest_of(f"{os.uname().machine}\n{text}".encode()))

    def execute(self, devices: Sequence[str], device_variable: str) -> Result:
        execution, plain = self._execution, self._command
        device_request = ResourceRequest("device", devices, execution.needs.devices)
        core_request = ResourceRequest("core", list(map(str, host.allowed_cores())), execution.needs.cores)
        # Every worker takes devices before cores, so no two wait for each other.
        with (
            holding(device_request, execution.abort) as own_devices,
            holding(core_request, execution.abort) as own_cores,
        ):
            ids = ",".join(own_devices)
            env = {name: value.replace(DEVICE, ids) for name, value in plain.env.items()}
            command = plain._replace(
                args=[arg.replace(DEVICE, ids) for arg in plain.args],
                env=env | ({device_variable: ids} if ids else {}),
                cores=list(map(int, own_cores)),
                inherited_fds=[*own_devices.values(), *own_cores.values()],
            )
            self._accept(execution.run(self._sandbox, command))
        paths = {path for pattern in self._sandbox.action.outputs for path in self._outputs(pattern)}
        return execution.store_result(self._sandbox.read(sorted(paths)))

    def _accept(self, ended: Ended, prefix: str = "") -> None:
        if failure := judge_job(ended, disk_is_full=self._execution.workplace.disk_is_full()):
            raise Failed(failure[0], prefix + failure[1])

    def _outputs(self, pattern: str) -> list[Path]:
        if paths := self._sandbox.matching(pattern):
            return paths
        message, cwd = f"the output pattern {pattern!r} matched no file", self._sandbox.action.cwd
        if cwd and self._sandbox.matching(meant := f"{glob.escape(cwd)}/{pattern}"):
            message += f". Outputs start at the sandbox, not at cwd: {meant!r} would match"
        raise Failed("source", message)


def judge_job(ended: Ended, *, disk_is_full: bool) -> tuple[Fault, str] | None:
    if ended.timed_out:
        return "timeout", ended.describe()
    if not ended.status:
        return None
    if disk_is_full:
        return "host", "the scratch disk is full"
    # Any other signal is the job's own crash.
    killed = ended.status in (-signal.SIGKILL, KILLED_STATUS)
    return "killed" if killed else "source", f"the command {ended.describe()}"
