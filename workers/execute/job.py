"""Runs one job: its fingerprint, then its command on the cores and devices that it holds alone."""

import contextlib
import glob
import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path

from farm.action import DEVICE, Action, Result, digest_of
from farm.board.messages import Fault
from farm.system import host
from farm.system.process import Ended, Launch
from workers.devices import Devices
from workers.execute.execution import KILLED_STATUS, Execution, Output
from workers.execute.host_locks import ResourceRequest, holding
from workers.execute.sandbox import Failed, Sandbox

# For the likes of `> >(gzip > out.gz)`, which the shell does not wait for.
LEFTOVER_SECONDS = 5


class JobRun:
    def __init__(self, execution: Execution, sandbox: Sandbox, devices: Devices) -> None:
        self._execution, self._sandbox, self._devices = execution, sandbox, devices
        execution.fill(sandbox, writable=True)
        command = sandbox.command()
        self._command = command._replace(env=devices.variable_for_all | command.env)

    def fingerprinted(self) -> Action:
        """The action under which the result is cached. Both streams count: `gcc -v` uses only stderr."""
        sandbox, action = self._sandbox, self._sandbox.action
        if not action.fingerprint:
            return action
        command = self._command._replace(args=list(map(sandbox.expand, action.fingerprint)))
        if failure := self._run(command, "fingerprint: "):
            raise failure
        log = self._execution.growing_log
        assert log
        text = sandbox.anonymise(log.data.decode(errors="backslashreplace")) + log.digest_of_left_out
        self._execution.log = ""
        return action.with_note("fingerprint", digest_of(f"{os.uname().machine}\n{text}".encode()))

    def execute(self) -> Result:
        execution, plain = self._execution, self._command
        device_request = ResourceRequest("device", self._devices.ids, execution.needs.devices)
        core_request = ResourceRequest("core", list(map(str, host.allowed_cores())), execution.needs.cores)
        # Every worker takes devices before cores, so no two wait for each other.
        with (
            holding(device_request, execution) as own_devices,
            holding(core_request, execution) as own_cores,
        ):
            ids = ",".join(own_devices)
            env = {name: value.replace(DEVICE, ids) for name, value in plain.env.items()}
            command = plain._replace(
                args=[arg.replace(DEVICE, ids) for arg in plain.args],
                env=env | (self._devices.variable_for(own_devices) if ids else {}),
                cores=list(map(int, own_cores)),
                inherited_fds=[*own_devices.values(), *own_cores.values()],
                leftover_seconds=LEFTOVER_SECONDS,
            )
            failure = self._run(command)
        try:
            if failure:
                raise failure
            return execution.store_result(lambda: self._sandbox.read(self._all_outputs()))
        except Failed as failed:
            if failed.fault in ("source", "timeout"):
                execution.partial_outputs = execution.store_files(self._readable_outputs)
            raise

    def _run(self, command: Launch, prefix: str = "") -> Failed | None:
        began, ended = time.monotonic(), self._execution.run(self._sandbox, command)
        self._execution.leftovers = ended.leftovers
        failure = judge_job(ended, disk_was_full=self._execution.workplace.disk.was_full(began))
        return Failed(failure[0], prefix + failure[1]) if failure else None

    def _all_outputs(self) -> list[Path]:
        return sorted({path for pattern in self._sandbox.action.outputs for path in self._outputs(pattern)})

    def _readable_outputs(self) -> Iterator[Output]:
        paths: set[Path] = set()
        for pattern in self._sandbox.action.outputs:
            with contextlib.suppress(Failed):
                paths.update(self._sandbox.matching(pattern))
        for path in sorted(paths):
            with contextlib.suppress(Failed, OSError):
                yield from self._sandbox.read([path])

    def _outputs(self, pattern: str) -> list[Path]:
        if paths := self._sandbox.matching(pattern):
            return paths
        message, cwd = f"the output pattern {pattern!r} matched no file", self._sandbox.action.cwd
        if cwd and self._sandbox.matching(meant := f"{glob.escape(cwd)}/{pattern}"):
            message += f". Outputs start at the sandbox, not at cwd: {meant!r} would match"
        raise Failed("source", message)


def judge_job(ended: Ended, *, disk_was_full: bool) -> tuple[Fault, str] | None:
    if ended.timed_out:
        return "timeout", ended.describe()
    # Even if it exits 0, since it may have ignored a write that failed.
    if disk_was_full:
        return "host", "the scratch disk is full"
    if not ended.status:
        return None
    # Any other signal is the job's own crash.
    killed = ended.status in (-signal.SIGKILL, KILLED_STATUS)
    return "killed" if killed else "source", f"the command {ended.describe()}"
