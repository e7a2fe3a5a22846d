"""Stands in for asc_opc or opc: hands one call to `farm wrap`, and ends as it is told.

It starts once for every kernel, so it imports only what is built into the interpreter. Both ends run the
same interpreter, which lets them speak marshal.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import marshal
import os
import sys


def main(folder: str, former_bash_env: str, name: str, *args: str) -> int:
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    search_path = [entry for entry in os.get_exec_path() if entry != f"{folder}/bin"]
    compiler = real_compiler(folder, name, search_path)
    variables = {**os.environb, b"PATH": os.fsencode(":".join(search_path))}
    try:
        call = [os.fsencode(arg) for arg in (name, compiler, *args)], os.getcwdb(), variables
        status, out, err = marshal.loads(exchange(f"{folder}/socket", marshal.dumps(call)))
    except (OSError, EOFError, ValueError):
        print(f"{name}: error: farm wrap ended before it answered this call.", file=sys.stderr)
        return 1
    if status is None:
        become(compiler, args, search_path, former_bash_env)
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


def exchange(address: str, request: bytes) -> bytes:
    connection = _socket.socket(_socket.AF_UNIX)
    connection.connect(address)
    connection.sendall(len(request).to_bytes(4, "big") + request)
    return b"".join(iter(lambda: connection.recv(1 << 16), b""))


def become(compiler: str, args: tuple[str, ...], search_path: list[str], former_bash_env: str) -> None:
    """The compiler looks itself up on PATH to find its headers, so it must not meet the forwarder."""
    env = {**os.environ, "PATH": ":".join(search_path), "BASH_ENV": former_bash_env}
    for ignored_by_python in (_signal.SIGPIPE, _signal.SIGXFSZ):
        _signal.signal(ignored_by_python, _signal.SIG_DFL)
    # A shell also runs a launcher that lacks a `#!` line, and words the error if it cannot be run.
    os.execve("/bin/sh", ["sh", "-c", 'exec "$0" "$@"', compiler, *args], env)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
