"""`farm web`: serves the read-only pages and metrics."""

import contextlib
import socket

import click

from farm.cli.common.status import farm_status
from farm.errors import InputError


@click.command("web")
@click.option("--host", default="127.0.0.1", metavar="ADDRESS", help="Where to listen. [127.0.0.1]")
@click.option("--port", type=click.IntRange(0, 65535), default=8780, metavar="N", help="0 picks one. [8780]")
def command(host: str, port: int) -> None:
    """Serve builds, workers and queues as live pages, and /metrics for Prometheus.

    The pages change nothing, and ask for no password. On a loopback address they answer only to
    the name localhost or a loopback address; give --host to serve others.

    \b
    Example:
      farm web --port 8780
    """
    import uvicorn

    from farm.system.own_process import keep_memory_private
    from farm.web.app import is_loopback, make_app

    status = farm_status()
    # It runs as the same user as the jobs, and knows the password.
    keep_memory_private()
    with _listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        app = make_app(status, local_only=is_loopback(address))
        if not is_loopback(address):
            click.echo("warning: whoever can reach this port can read every build's logs.", err=True)
        click.echo(f"Serving on http://{f'[{address}]' if ':' in address else address}:{port}/")
        # Without `workers`, it would read WEB_CONCURRENCY.
        config = uvicorn.Config(app, workers=1, log_config=None, lifespan="off", timeout_graceful_shutdown=5)
        # A signal is how a server is meant to end.
        with contextlib.suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    # A script's empty variable would otherwise mean every address.
    if not host:
        raise InputError("--host is empty. Name an address, or leave the flag out.")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise InputError(
            f"Cannot listen on {host}:{port}: {cause}. Choose another --host or --port."
        ) from error
