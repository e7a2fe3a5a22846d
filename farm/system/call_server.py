"""Listens for the small programs that stand in for a tool, and answers each from a thread of its own.

A message is its length in four bytes, and then marshal's form. Both ends run the same interpreter.
"""

import errno
import marshal
import os
import resource
import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

MAX_CALLS = 1000
DESCRIPTORS_FOR_THE_REST = 128
RETRY_SECONDS = 0.1
# Linux's struct ucred: process, user and group.
_CREDENTIALS = struct.Struct("iII")


class Connection:
    def __init__(self, connection: socket.socket) -> None:
        self._socket, self._watch = connection, select.poll()
        self._watch.register(connection, select.POLLIN)

    def send(self, message: Any, descriptors: Sequence[int] = ()) -> None:
        """The descriptors come with the length."""
        data = marshal.dumps(message)
        socket.send_fds(self._socket, [len(data).to_bytes(4, "big")], descriptors)
        self._socket.sendall(data)

    def receive(self) -> Any:
        with self._socket.makefile("rb") as stream:
            return marshal.loads(stream.read(int.from_bytes(stream.read(4), "big")))

    def is_gone(self) -> bool:
        """A caller sends nothing until it has its answer, so anything to read is its end."""
        return bool(self._watch.poll(0))


class CallServer:
    def __init__(self, address: str, serve: Callable[[Connection], None]) -> None:
        self._serve = serve
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(address)
        self._listener.listen(socket.SOMAXCONN)
        # Each call holds a descriptor. Those that there is no room for wait in `connect`.
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._places = min(MAX_CALLS, max(8, descriptors - DESCRIPTORS_FOR_THE_REST))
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
                    time.sleep(RETRY_SECONDS)
                    continue
                self._room.acquire()
                threading.Thread(target=self._answer, args=[connection], name="call", daemon=True).start()

    def _answer(self, connection: socket.socket) -> None:
        try:
            # A caller can be killed at any point, and then nobody is left to tell.
            with connection, suppress(ConnectionError, EOFError):
                peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
                # An abstract socket has no permissions.
                if _CREDENTIALS.unpack(peer)[1] in (0, os.geteuid()):
                    self._serve(Connection(connection))
        finally:
            self._room.release()
