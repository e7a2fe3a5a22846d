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
from farm.system.view import Mount
from workers.keys.jobserver import MAKE_FLAGS

MAKE = "make"
# Tells kernels apart, which all have the same paths.
TOKEN_VARIABLE = "KERNEL_CALL_TOKEN"
_SHIM = Path(__file__).with_name("shim.py").read_text()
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
        self._connection.send((status, output.encode(errors="replace"), None, None))

    def run_real(self, args: Sequence[str], jobserver_ends: Sequence[int] = ()) -> None:
        self._connection.send((None, b"", list(map(os.fsencode, args)), MAKE_FLAGS), jobserver_ends)


class ShimCalls:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # By the token of each running kernel.
        self._handlers: dict[str, Callable[[ShimCall], None]] = {}
        self._writing = threading.Lock()

    def folder_for(self, bisheng: str | None) -> Path:
        """With stand-ins for make and that bisheng. It is checked each time, as a cleaner may empty it."""
        folder = self._folder / digest_of(os.fsencode(bisheng or ""))[:8]
        shim = [sys.executable, "-IS", str(self._folder / "shim.py"), str(folder)]
        programs = {MAKE: f'#!/bin/sh\nexec {shlex.join([*shim, MAKE])} "$@"\n', "../shim.py": _SHIM}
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
            if not os.access(self._folder / "socket", os.F_OK):
                self._listen()
        return folder

    @contextlib.contextmanager
    def intercepted(
        self, command: Launch, folder: Path, handler: Callable[[ShimCall], None]
    ) -> Iterator[Launch]:
        """Yields the command to run. `handler` gets each call in a thread of its own."""
        self._handlers[token := secrets.token_hex(16)] = handler
        env = command.env | {"PATH": f"{folder}:{command.env['PATH']}", TOKEN_VARIABLE: token}
        shims = Mount(str(self._folder), str(self._folder), "read")
        try:
            yield command._replace(
                env=env, namespaces=command.namespaces and command.namespaces.adding(shims)
            )
        finally:
            del self._handlers[token]

    def _listen(self) -> None:
        """An isolated compile cannot reach an abstract socket. This one's path may be too long to bind."""
        folder = os.open(self._folder, os.O_PATH)
        try:
            CallServer(f"/proc/self/fd/{folder}/socket", self._answer)
        finally:
            os.close(folder)

    def _answer(self, connection: Connection) -> None:
        call = ShimCall(connection)
        if handler := self._handlers.get(call.launch.env.pop(TOKEN_VARIABLE, "")):
            handler(call)
        else:
            call.run_real(call.launch.args)
