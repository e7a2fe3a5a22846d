"""Stands in for make or bisheng: hands one call to the worker, which does the work or has the real one run.

It starts once for every batch, so it imports only what is built into the interpreter. Both ends run the
same interpreter, which lets them speak marshal.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import marshal
import os
import sys


def main(own_folder: str, program: str, *args: str) -> int:
    # Python has changed its own copy of the environment by now.
    with open("/proc/self/environ", "rb") as file:
        env = dict(item.partition(b"=")[::2] for item in file.read().split(b"\0") if item)
    folders = env.get(b"PATH", b"").split(b":")
    env[b"PATH"] = b":".join(folder for folder in folders if folder != os.fsencode(own_folder))
    connection = _socket.socket(_socket.AF_UNIX)
    # The folder's own path may be too long for a socket.
    connection.connect(f"/proc/self/fd/{os.open(f'{own_folder}/..', os.O_PATH)}/socket")
    call = marshal.dumps(([os.fsencode(arg) for arg in (program, *args)], os.getcwdb(), env))
    connection.sendall(len(call).to_bytes(4, "big") + call)
    # The worker closes the connection after its one answer.
    _, descriptors, _, _ = connection.recvmsg(4, _socket.CMSG_SPACE(8))
    answer = b"".join(iter(lambda: connection.recv(1 << 16), b""))
    status, output, real_args, make_flags = marshal.loads(answer)
    if status is not None:
        sys.stderr.buffer.write(output)
        return int(status)
    for _, _, ends in descriptors:
        env[b"MAKEFLAGS"] = make_flags.format(*memoryview(ends).cast("i")).encode()
    for ignored_by_python in (_signal.SIGPIPE, _signal.SIGXFSZ):
        _signal.signal(ignored_by_python, _signal.SIG_DFL)
    # The shell words the error if there is no such program.
    return os.execve("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", program, *real_args], env)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
