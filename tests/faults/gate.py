"""A launcher in front of a toolkit's compiler, through which tests watch, hold and spoil compiles."""

import fcntl
from typing import NamedTuple

import psutil

from tests.harness import wait_for

# A compile's TMPDIR lies in its worker's scratch folder, which is named after the worker.
# A call opens its lock before it is listed, so a test that has seen it may remove the file to let others by.
LAUNCHER = """#!/bin/sh
gate={gate}; compiler={compiler}; worker=${{TMPDIR%.runs/*}}; worker=${{worker##*/}}
{{ echo "$worker $$" >> $gate/calls; flock --shared 9; }} 9>> $gate/$worker.lock
if [ -e $gate/$worker.sh ]; then . $gate/$worker.sh; fi
exec $compiler "$@"
"""
# The lines that spoil a tiling key can read $key.
KEY_LAUNCHER = LAUNCHER.replace("{{ echo", 'key="$*"; key=${{key##*KEY_VAR=}}; key=${{key%UL*}}\n{{ echo')


class Call(NamedTuple):
    worker: str
    pid: int

    @property
    def is_running(self):
        try:
            return psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False


class Gate:
    def __init__(self, site, entry, program="asc_opc"):
        self.folder = site.folder / f"{program}-gate"
        self._locks = {}
        launcher = self.folder / "bin" / program
        launcher.parent.mkdir(parents=True)
        text = LAUNCHER if program == "asc_opc" else KEY_LAUNCHER
        launcher.write_text(text.format(gate=self.folder, compiler=entry.folder / "toolkit/bin" / program))
        launcher.chmod(0o755)
        (self.folder / "calls").touch()
        site.env["PATH"] = f"{launcher.parent}:{site.env['PATH']}"

    @property
    def calls(self):
        lines = (self.folder / "calls").read_text().split("\n")[:-1]
        return [Call(worker, int(pid)) for worker, pid in map(str.split, lines)]

    @property
    def workers(self):
        """Who has run each compile so far, as in "aab"."""
        return "".join(call.worker for call in self.calls)

    def call(self, number):
        """Waits for the compile with this number, counted from 1."""
        return wait_for(lambda: self.calls[number - 1 : number])[0]

    def hold(self, *workers):
        for worker in workers:
            self._locks[worker] = open(self.folder / f"{worker}.lock", "w")  # noqa: SIM115 - until `release`
            fcntl.flock(self._locks[worker], fcntl.LOCK_EX)

    def release(self, *workers):
        for worker in workers or list(self._locks):
            self._locks.pop(worker).close()

    def spoil(self, worker, script):
        """From now on the worker's compiles first run these shell lines."""
        (self.folder / f"{worker}.sh").write_text(script)
