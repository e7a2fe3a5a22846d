"""Runs a command with the forwarder on its PATH, for as long as one build serves its calls."""

import shlex
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from farm.coordinator.build import Build
from farm.coordinator.recorder import Observer
from farm.errors import Cancelled, Crash, Exit, FarmError
from farm.journal import Journal
from farm.kernels.steps import CompileOptions
from farm.services import Services
from farm.system.crashes import on_thread_crash
from farm.system.text import counted, printable
from farm.wrap.child import Child
from farm.wrap.counts import CallCounts
from farm.wrap.handler import CallHandler
from farm.wrap.server import Server
from farm.wrap.shim import Shim

LAST_REPLY_SECONDS = 2


class Wrapped(NamedTuple):
    status: int
    journal: Journal
    calls: CallCounts


def wrap(services: Services, words: Sequence[str], options: CompileOptions) -> Wrapped:
    build = Build(services, "wrap", printable(shlex.join(words)), [_Messages()])
    with ExitStack() as stack:
        shim = Shim()
        stack.callback(shim.close)
        handler = CallHandler(build, options, shim.folder)
        on_thread_crash(handler.note_error)
        stack.callback(Server(shim.socket, handler.answer).close, LAST_REPLY_SECONDS)
        child = Child(words, shim.env)
        journal = build.run(partial(_wait_for_command, child, handler))
        handler.concluded.set()
        is_cancelled = journal.build.state == "cancelled"
        if not is_cancelled:
            # After an error of the farm the command goes on, and its calls fail with the reason.
            child.wait()
        if is_cancelled or child.signals:
            child.interrupt()
            child.finish_off()
            return Wrapped(child.status or Exit.INTERRUPTED, journal, handler.calls)
    return Wrapped(Exit.FARM if isinstance(journal.error, Crash) else child.status, journal, handler.calls)


def _wait_for_command(child: Child, handler: CallHandler, build: Build) -> None:
    child.wait(or_until=build.over.is_set)
    if child.signals:
        child.interrupt()
        build.services.stop_retrying()
        raise Cancelled("Interrupted.")
    if handler.crash:
        raise handler.crash
    if handler.refusals:
        # Otherwise the reports and `farm status` would call this build a success.
        calls = f"{counted(len(handler.refusals), 'call')} of {handler.calls.compiler}"
        raise FarmError(f"{calls} got no kernels. {handler.refusals[0]}")
    build.stop()


class _Messages(Observer):
    """The terminal is the command's, so there is no progress display."""

    def said(self, text: str) -> None:
        print(f"farm: {printable(text)}", file=sys.stderr, flush=True)
