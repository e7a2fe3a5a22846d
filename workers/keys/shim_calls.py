"""Puts a `make` and a `bisheng` of the worker's own before asc_opc, and brings each call to its kernel."""

import contextlib
import os
import secrets
import shlex
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from farm.action import digest_of
from farm.cann.compiler.makefile import KEY_OPTION
from farm.system.call_server import CallServer, Connection
from farm.system.files import write_atomically
from farm.system.process import Launch
from workers.keys.jobserver import MAKE_FLAGS

MAKE = "make"
# Most calls only preprocess, and the real make must not wait for the worker. These do not even start Python.
_BISHENG = """#!/bin/sh
case "$MAKELEVEL $* " in
  [0-9]* | *" -E "*) ;;
  *" {key_option}"*) exec {shim} "$@" ;;
esac
own={folder}:
case $PATH in *"$own"*) PATH=${{PATH%%"$own"*}}${{PATH#*"$own"}} ;; esac
exec {real} "$@"
"""


class ShimCall:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        args, cwd, env = connection.receive()
        variables = {os.fsdecode(name): os.fsdecode(value) for name, value in env.items()}
        # MAKE, or the path of the real bisheng.
        self.program, *rest = map(os.fsdecode, args)
        self.launch = Launch(rest, variables, os.fsdecode(cwd))

    def exit(self, status: int = 0, output: str = "") -> None:
        self._connection.send((status, output.encode(errors="replace"), None, None, None))

    def run_real(self, args: Sequence[str], pipes: Sequence[Path] = ()) -> None:
        """`pipes` are those of a jobserver."""
        words = [list(map(os.fsencode, part)) for part in (args, pipes)]
        self._connection.send((None, b"", *words, MAKE_FLAGS))


class ShimCalls:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # Abstract, so that it has no path that could be too long or be cleaned away.
        self._address = f"farm-shim-{secrets.token_hex(16)}"
        # By TMPDIR, of which each running kernel has its own.
        self._handlers: dict[str, Callable[[ShimCall], None]] = {}
        self._writing = threading.Lock()
        CallServer(f"\0{self._address}", self._answer)

    def folder_for(self, bisheng: str | None) -> Path:
        """With stand-ins for make and that bisheng. It is checked each time, as a cleaner may empty it."""
        folder = self._folder / digest_of(os.fsencode(bisheng or ""))[:8]
        shim = [sys.executable, "-IS", str(Path(__file__).with_name("shim.py")), self._address, str(folder)]
        programs = {MAKE: f'#!/bin/sh\nexec {shlex.join([*shim, MAKE])} "$@"\n'}
        if bisheng:
            paths = {"folder": shlex.quote(str(folder)), "real": shlex.quote(bisheng)}
            programs["bisheng"] = _BISHENG.format(
                key_option=KEY_OPTION, shim=shlex.join([*shim, bisheng]), **paths
            )
        with self._writing:
            for name, text in programs.items():
                if not os.access(folder / name, os.X_OK):
                    write_atomically(folder / name, os.fsencode(text))
                    (folder / name).chmod(0o700)
        return folder

    @contextlib.contextmanager
    def intercepted(
        self, command: Launch, folder: Path, handler: Callable[[ShimCall], None]
    ) -> Iterator[Launch]:
        """Yields the command to run. `handler` gets each call in a thread of its own."""
        self._handlers[command.env["TMPDIR"]] = handler
        try:
            yield command._replace(env=command.env | {"PATH": f"{folder}:{command.env['PATH']}"})
        finally:
            del self._handlers[command.env["TMPDIR"]]

    def _answer(self, connection: Connection) -> None:
        call = ShimCall(connection)
        if handler := self._handlers.get(call.launch.env.get("TMPDIR", "")):
            handler(call)
        else:
            call.run_real(call.launch.args)
