"""Puts a `make` of the worker's own before asc_opc, and brings each call of it to the right kernel."""

import contextlib
import marshal
import os
import secrets
import shlex
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from farm.system.files import write_atomically
from farm.system.logging import log
from farm.system.process import Launch
from workers.keys.jobserver import MAKE_FLAGS

# Linux's struct ucred: process, user and group.
_CREDENTIALS = struct.Struct("iII")
RETRY_SECONDS = 0.1


class MakeCall:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        args, cwd, env = marshal.loads(b"".join(iter(lambda: connection.recv(1 << 16), b"")))
        variables = {os.fsdecode(name): os.fsdecode(value) for name, value in env.items()}
        self.launch = Launch(list(map(os.fsdecode, args)), variables, os.fsdecode(cwd))

    def succeed(self) -> None:
        self._connection.sendall(marshal.dumps((None, None, None)))

    def run_real_make(self, args: Sequence[str], pipes: Sequence[Path] = ()) -> None:
        """`pipes` are those of a jobserver."""
        words = [list(map(os.fsencode, part)) for part in (args, pipes)]
        self._connection.sendall(marshal.dumps([*words, MAKE_FLAGS]))


class MakeCalls:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # Abstract, so that it has no path that could be too long or be cleaned away.
        self._address = f"farm-make-{secrets.token_hex(16)}"
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"\0{self._address}")
        self._listener.listen(socket.SOMAXCONN)
        # By TMPDIR, of which each running kernel has its own.
        self._handlers: dict[str, Callable[[MakeCall], None]] = {}
        self._writing = threading.Lock()
        threading.Thread(target=self._accept_forever, name="make", daemon=True).start()

    @contextlib.contextmanager
    def intercepted(self, command: Launch, handler: Callable[[MakeCall], None]) -> Iterator[Launch]:
        """Yields the command to run. `handler` gets each call of make in a thread of its own."""
        self._write_program()
        self._handlers[command.env["TMPDIR"]] = handler
        try:
            yield command._replace(env=command.env | {"PATH": f"{self._folder}:{command.env['PATH']}"})
        finally:
            del self._handlers[command.env["TMPDIR"]]

    def _write_program(self) -> None:
        """Checked for each kernel, since a cleaner of temporary folders may remove it."""
        program, shim = self._folder / "make", Path(__file__).with_name("make_shim.py")
        with self._writing:
            if not os.access(program, os.X_OK):
                start = shlex.join([sys.executable, "-IS", str(shim), self._address, str(self._folder)])
                write_atomically(program, os.fsencode(f'#!/bin/sh\nexec {start} "$@"\n'))
                program.chmod(0o700)

    def _accept_forever(self) -> None:
        while True:
            try:
                connection, _ = self._listener.accept()
            except OSError as error:
                log.warning("make_kept_waiting", cause=error.strerror)
                time.sleep(RETRY_SECONDS)
            else:
                threading.Thread(target=self._answer, args=[connection], name="batch", daemon=True).start()

    def _answer(self, connection: socket.socket) -> None:
        # Any of these means that the caller was killed.
        with connection, contextlib.suppress(OSError, EOFError, ValueError):
            peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            if _CREDENTIALS.unpack(peer)[1] != os.geteuid():
                return
            call = MakeCall(connection)
            if handler := self._handlers.get(call.launch.env.get("TMPDIR", "")):
                handler(call)
            else:
                call.run_real_make(call.launch.args)
