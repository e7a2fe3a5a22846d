"""`--detach`: the command goes on in a process of its own, and this one leaves once the input is accepted."""

import contextlib
import functools
import os
import select
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import click

from farm.cli.common.options import echo_json, say
from farm.coordinator.recorder import Observer
from farm.errors import FarmError
from farm.journal import BuildRecord

STDIN, STDOUT, STDERR = range(3)
BLOCK_BYTES = 1 << 16
LOGS_KEPT = 100


def detachable(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the flag. The command gets `id_pipe` instead, for a `Detached`."""

    @functools.wraps(command)
    def detaching(detach: bool, **flags: Any) -> None:
        command(id_pipe=_fork(as_json=flags["as_json"]) if detach else None, **flags)

    why = "Check the input, print the build's id and return. The build goes on."
    return click.option("--detach", is_flag=True, help=why)(detaching)


class Detached(Observer):
    """Gives the waiting parent the build's id. All further output goes to a file in `home`."""

    def __init__(self, id_pipe: int, home: Path) -> None:
        self._id_pipe: int | None = id_pipe
        self._folder = home / "detached"

    def input_accepted(self, build: BuildRecord) -> None:
        if self._id_pipe is None:
            return
        _redirect(os.devnull, STDOUT, STDERR)
        with contextlib.suppress(BrokenPipeError):
            os.write(self._id_pipe, build.id.encode())
        os.close(self._id_pipe)
        self._id_pipe = None
        with contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            # Only stderr, which a full disk cannot make fail. The journal has all that stdout gets.
            _redirect(self._folder / f"{build.id}.log", STDERR)
            for old in sorted(self._folder.glob("*.log"))[:-LOGS_KEPT]:
                old.unlink()


def _fork(*, as_json: bool) -> int:
    """Returns only in the child. It never gets the caller's streams, for whose end a script would wait."""
    # A stream that is closed would lend its number to a pipe.
    while (filler := os.open(os.devnull, os.O_RDWR)) <= STDERR:
        pass
    os.close(filler)
    ids, outputs = os.pipe(), {STDOUT: os.pipe(), STDERR: os.pipe()}
    if child := os.fork():
        for _, writing in (ids, *outputs.values()):
            os.close(writing)
        _wait_for(child, ids[0], {pipe[0]: stream for stream, pipe in outputs.items()}, as_json=as_json)
    os.setsid()
    _redirect(os.devnull, STDIN)
    os.close(ids[0])
    for stream, (reading, writing) in outputs.items():
        os.dup2(writing, stream)
        os.close(reading)
        os.close(writing)
    return ids[1]


def _wait_for(child: int, ids: int, streams: dict[int, int], *, as_json: bool) -> NoReturn:
    """Until there is a build to leave behind, Ctrl-C ends the command as it would without the flag."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, functools.partial(_pass_on, child))
    while ids not in select.select([ids, *streams], [], [])[0]:
        _copy_waiting(streams)
    build = os.read(ids, BLOCK_BYTES).decode()
    _copy_waiting(streams)
    if not build:
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if code < 0:
            raise FarmError(f"The build's process died of signal {-code} before the build had started.")
        sys.exit(code)
    say(f"The build goes on by itself. `farm attach {build}` follows it.")
    echo_json({"build": build}) if as_json else click.echo(build)
    sys.exit()


def _pass_on(child: int, number: int, _frame: object) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(child, number)


def _copy_waiting(streams: dict[int, int]) -> None:
    while ready := select.select(streams, [], [], 0)[0]:
        for pipe in ready:
            if data := os.read(pipe, BLOCK_BYTES):
                click.echo(data, nl=False, err=streams[pipe] == STDERR)
            else:
                del streams[pipe]


def _redirect(path: Path | str, *streams: int) -> None:
    file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    for stream in streams:
        os.dup2(file, stream)
    os.close(file)
