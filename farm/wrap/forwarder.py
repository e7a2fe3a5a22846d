"""Stands in for asc_opc or opc: hands one call to `farm wrap`, and ends as it is told.

It starts once for every kernel, so it imports only what is built into the interpreter. Both ends run the
same interpreter, which lets them speak marshal.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import marshal
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

LOG_BYTES = 1 << 16


def main(folder: str, former_bash_env: str, name: str, *args: str) -> int:
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    search_path = [entry for entry in os.get_exec_path() if entry != f"{folder}/bin"]
    compiler = real_compiler(folder, name, search_path)
    variables = {**os.environb, b"PATH": os.fsencode(":".join(search_path))}
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        connection.connect(f"{folder}/socket")
        call = [os.fsencode(arg) for arg in (name, compiler, *args)], os.getcwdb(), variables
        status, out, err = exchange(connection, call)
    except (OSError, EOFError, ValueError):
        print(f"{name}: error: farm wrap ended before it answered this call.", file=sys.stderr)
        return 1
    if status is None:
        status, log = run(compiler, args, search_path, former_bash_env)
        try:  # noqa: SIM105 - contextlib is slow to import
            exchange(connection, (status, log))
        except (OSError, EOFError):
            pass  # The compiler's work holds even if farm wrap has ended.
    # A project may have killed the launcher that reads this.
    _signal.signal(_signal.SIGPIPE, _signal.SIG_DFL)
    sys.stdout.buffer.write(out)
    sys.stdout.flush()
    sys.stderr.buffer.write(err)
    return int(status)


def real_compiler(folder: str, name: str, search_path: list[str]) -> str:
    for path in (os.path.abspath(os.path.join(entry, name)) for entry in search_path):
        is_program = os.access(path, os.X_OK) and os.path.isfile(path)
        if is_program and not os.path.samefile(path, f"{folder}/bin/{name}"):
            return path
    return ""


def exchange(connection: _socket.socket, message: "Any") -> "Any":
    data = marshal.dumps(message)
    connection.sendall(len(data).to_bytes(4, "big") + data)
    with open(connection.fileno(), "rb", closefd=False) as stream:
        return marshal.loads(stream.read(int.from_bytes(stream.read(4), "big")))


def run(compiler: str, args: tuple[str, ...], search_path: list[str], bash_env: str) -> tuple[int, bytes]:
    """Runs the real compiler, and returns its status and the end of its standard output."""
    import subprocess

    # The compiler looks itself up on PATH to find its headers, so it must not meet the forwarder.
    env = {**os.environ, "PATH": ":".join(search_path), "BASH_ENV": bash_env}
    # A shell also runs a launcher that lacks a `#!` line, and words the error if it cannot be run.
    command, log = ["/bin/sh", "-c", 'exec "$0" "$@"', compiler, *args], b""
    # Inherited descriptors stay open, for those of make's job server.
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, bufsize=0, close_fds=False) as process:
        for number in (_signal.SIGTERM, _signal.SIGHUP):
            _signal.signal(number, lambda number, _: process.send_signal(number))
        # If nobody reads on, as in `asc_opc --help | head`, end quietly as the compiler would.
        _signal.signal(_signal.SIGPIPE, _signal.SIG_DFL)
        while process.stdout and (piece := process.stdout.read(LOG_BYTES)):
            sys.stdout.buffer.write(piece)
            sys.stdout.flush()
            log = (log + piece)[-LOG_BYTES:]
    _signal.signal(_signal.SIGPIPE, _signal.SIG_IGN)
    return 128 - process.returncode if process.returncode < 0 else process.returncode, log


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
