"""Answers a container platform's probes over HTTP, from what the worker knows already."""

import socket
import threading
import time
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from farm.errors import InputError

# Far longer than any call to a Redis that does not answer.
STUCK_AFTER_SECONDS = 120


class Health:
    """The daemon keeps its fields current. The answers hold only fixed words, since anybody may ask."""

    def __init__(self) -> None:
        # When the slower of the worker's two loops last went round. A worker that is starting has none.
        self.last_turn: Callable[[], float] = time.monotonic
        self.state = "starting"

    def answer(self, path: str) -> tuple[HTTPStatus, str]:
        state = "stuck" if time.monotonic() - self.last_turn() > STUCK_AFTER_SECONDS else self.state
        verdicts = {"/live": state != "stuck", "/ready": state == "ready"}
        if path not in verdicts:
            return HTTPStatus.NOT_FOUND, "ask for /live or /ready"
        return HTTPStatus.OK if verdicts[path] else HTTPStatus.SERVICE_UNAVAILABLE, state

    def serve(self, port: int) -> None:
        try:
            server = _Server(port, self)
        except OSError as error:
            cause = str(error.strerror).partition(" (")[0]
            raise InputError(f"Cannot listen on port {port}: {cause}. Choose another health_port.") from error
        threading.Thread(target=server.serve_forever, name="health", daemon=True).start()


class _Server(ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, port: int, health: Health) -> None:
        super().__init__(("", port), _Handler, bind_and_activate=False)
        self.socket.close()
        has_both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if has_both else socket.AF_INET
        self.socket = socket.create_server(("", port), family=family, dualstack_ipv6=has_both)
        self.health = health

    def handle_error(self, *_: object) -> None:
        """A probe that has given up closes its connection."""


class _Handler(BaseHTTPRequestHandler):
    timeout = 5
    server: _Server

    def do_GET(self) -> None:
        status, text = self.server.health.answer(self.path)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(f"{text}\n".encode())

    def log_message(self, *_: object) -> None:
        pass
