"""Listens for forwarders, and answers each from a thread of its own."""

import errno
import marshal
import os
import resource
import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MAX_CALLS = 1000
DESCRIPTORS_FOR_THE_BUILD = 128


@dataclass(frozen=True)
class Call:
    # asc_opc or opc.
    program: str
    args: list[str]
    cwd: Path
    variables: dict[str, str]
    # What the caller would have run without the forwarder, or "".
    real_compiler: str
    is_gone: Callable[[], bool]


@dataclass(frozen=True)
class Reply:
    # None tells the forwarder to run the real compiler.
    status: int | None
    out: str = ""
    err: str = ""
    # It then gets that compiler's exit status and the end of its standard output.
    when_ended: Callable[[int, str], None] | None = None


class Server:
    def __init__(self, address: Path, answer: Callable[[Call], Reply]) -> None:
        self._answer = answer
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(address))
        self._listener.listen(socket.SOMAXCONN)
        # Each call holds a descriptor. Those that there is no room for wait in `connect`.
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._places = min(MAX_CALLS, max(8, descriptors - DESCRIPTORS_FOR_THE_BUILD))
        self._room = threading.Semaphore(self._places)
        threading.Thread(target=self._accept, name="server", daemon=True).start()

    def close(self, seconds: float) -> None:
        """Refuses new calls, and lets those that are being answered end."""
        self._listener.shutdown(socket.SHUT_RDWR)
        for _ in range(self._places):
            if not self._room.acquire(timeout=seconds):
                break

    def _accept(self) -> None:
        with self._listener:
            while True:
                try:
                    connection, _ = self._listener.accept()
                except OSError as error:
                    # That is how a shutdown shows. Anything else, such as a lack of descriptors, passes.
                    if error.errno == errno.EINVAL:
                        return
                    time.sleep(0.1)
                    continue
                self._room.acquire()
                threading.Thread(target=self._serve, args=[connection], name="call", daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        try:
            # A forwarder can be killed at any point, and then nobody is left to tell.
            with connection, suppress(ConnectionError, EOFError):
                reply = self._answer(_receive_call(connection))
                texts = (text.encode(errors="surrogateescape") for text in (reply.out, reply.err))
                _send(connection, (reply.status, *texts))
                if reply.when_ended:
                    status, log = _receive(connection)
                    reply.when_ended(status, os.fsdecode(log))
                    _send(connection, None)
        finally:
            self._room.release()


def _send(connection: socket.socket, message: Any) -> None:
    data = marshal.dumps(message)
    connection.sendall(len(data).to_bytes(4, "big") + data)


def _receive(connection: socket.socket) -> Any:
    with connection.makefile("rb") as stream:
        return marshal.loads(stream.read(int.from_bytes(stream.read(4), "big")))


def _receive_call(connection: socket.socket) -> Call:
    words, cwd, variables = _receive(connection)
    program, compiler, *args = map(os.fsdecode, words)
    # A forwarder sends nothing until it has its answer, so anything to read is its end.
    watch = select.poll()
    watch.register(connection, select.POLLIN)
    return Call(
        program=program,
        args=args,
        cwd=Path(os.fsdecode(cwd)),
        variables={os.fsdecode(name): os.fsdecode(value) for name, value in variables.items()},
        real_compiler=compiler,
        is_gone=lambda: bool(watch.poll(0)),
    )
