"""Stands in for make or bisheng: hands one call to the worker, which does the work or has the real one run.

It starts once for every batch, so it imports only what is built into the interpreter. Both ends run the
same interpreter, which lets them speak marshal.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import marshal
import os
import sys


def main(address: str, own_folder: str, program: str, *args: str) -> int:
    # Python has changed its own copy of the environment by now.
    with open("/proc/self/environ", "rb") as file:
        env = dict(item.partition(b"=")[::2] for item in file.read().split(b"\0") if item)
    folders = env.get(b"PATH", b"").split(b":")
    env[b"PATH"] = b":".join(folder for folder in folders if folder != os.fsencode(own_folder))
    connection = _socket.socket(_socket.AF_UNIX)
    connection.connect(f"\0{address}")
    call = marshal.dumps(([os.fsencode(arg) for arg in (program, *args)], os.getcwdb(), env))
    connection.sendall(len(call).to_bytes(4, "big") + call)
    # The worker closes the connection after its one answer.
    answer = b"".join(iter(lambda: connection.recv(1 << 16), b""))
    status, output, real_args, pipes, make_flags = marshal.loads(answer[4:])
    if status is not None:
        sys.stderr.buffer.write(output)
        return int(status)
    if pipes:
        ends = os.open(pipes[0], os.O_RDONLY), os.open(pipes[1], os.O_WRONLY)
        for end in ends:
            os.set_inheritable(end, True)
        env[b"MAKEFLAGS"] = make_flags.format(*ends).encode()
    for ignored_by_python in (_signal.SIGPIPE, _signal.SIGXFSZ):
        _signal.signal(ignored_by_python, _signal.SIG_DFL)
    # The shell words the error if there is no such program.
    return os.execve("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", program, *real_args], env)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
