"""The calls that forwarders make, and the replies to them."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from farm.system.call_server import CallServer, Connection

LAST_REPLY_SECONDS = 2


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


def serve_forwarders(address: Path, answer: Callable[[Call], Reply]) -> CallServer:
    return CallServer(str(address), partial(_serve, answer))


def _serve(answer: Callable[[Call], Reply], connection: Connection) -> None:
    reply = answer(_receive_call(connection))
    texts = (text.encode(errors="surrogateescape") for text in (reply.out, reply.err))
    connection.send((reply.status, *texts))
    if reply.when_ended:
        status, log = connection.receive()
        reply.when_ended(status, os.fsdecode(log))
        connection.send(None)


def _receive_call(connection: Connection) -> Call:
    words, cwd, variables = connection.receive()
    program, compiler, *args = map(os.fsdecode, words)
    return Call(
        program=program,
        args=args,
        cwd=Path(os.fsdecode(cwd)),
        variables={os.fsdecode(name): os.fsdecode(value) for name, value in variables.items()},
        real_compiler=compiler,
        is_gone=connection.is_gone,
    )
