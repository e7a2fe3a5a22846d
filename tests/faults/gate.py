"""A launcher in front of a toolkit's compiler, through which tests watch, hold and spoil compiles."""

import fcntl
from typing import NamedTuple

from tests.harness import find_process, identity_of, wait_for

# A compile's TMPDIR lies in a folder that is named after its worker, or is mounted from there.
# A call opens its lock before it is listed, so a test that has seen it may remove the file to let others by.
LAUNCHER = """#!/bin/sh
gate={gate}; compiler={compiler}
case " $* " in *" -M "* | " --help ") exec $compiler "$@" ;; esac
worker=$TMPDIR$(cat /proc/self/mountinfo); worker=${{worker%%.runs/*}}; worker=${{worker##*/}}
{{ echo "$worker {process}" >> $gate/calls; flock --shared 9; }} 9>> $gate/$worker.lock
if [ -e $gate/$worker.sh ]; then . $gate/$worker.sh; fi
exec $compiler "$@"
"""
# The lines that spoil a tiling key can read $key.
KEY_LAUNCHER = LAUNCHER.replace("{{ echo", 'key="$*"; key=${{key##*KEY_VAR=}}; key=${{key%UL*}}\n{{ echo')


class Call(NamedTuple):
    worker: str
    identity: str

    @property
    def pid(self):
        return find_process(self.identity).pid

    @property
    def is_running(self):
        return bool(find_process(self.identity))


class Gate:
    def __init__(self, site, entry, program="asc_opc"):
        self.folder = site.folder / f"{program}-gate"
        self._locks = {}
        # farm takes the folder above `bin` for a toolkit, which no compile may write to.
        launcher = self.folder / "launcher/bin" / program
        launcher.parent.mkdir(parents=True)
        text = LAUNCHER if program == "asc_opc" else KEY_LAUNCHER
        compiler = entry.folder / "toolkit/bin" / program
        launcher.write_text(text.format(gate=self.folder, compiler=compiler, process=identity_of("$$")))
        launcher.chmod(0o755)
        (self.folder / "calls").touch()
        site.env["PATH"] = f"{launcher.parent}:{site.env['PATH']}"

    @property
    def calls(self):
        lines = (self.folder / "calls").read_text().split("\n")[:-1]
        return [Call(*line.split()) for line in lines]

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
