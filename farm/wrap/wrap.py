"""Runs a command with the forwarder on its PATH, for as long as one build serves its calls."""

import shlex
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from farm.coordinator.build import Build
from farm.errors import Cancelled
from farm.journal import Journal
from farm.kernels.steps import CompileOptions
from farm.report.progress import Messages
from farm.services import Services
from farm.system.crashes import on_thread_crash
from farm.system.environment import users_environment
from farm.system.text import printable
from farm.system.threads import briefly
from farm.wrap.child import Child
from farm.wrap.handler import CallHandler
from farm.wrap.server import LAST_REPLY_SECONDS, serve_forwarders
from farm.wrap.shim import Shim
from farm.wrap.toolkit import FirstCallersToolkit
from farm.wrap.verdict import conclude


def wrap(
    services: Services, words: Sequence[str], options: CompileOptions, report: Callable[[Journal], None]
) -> Journal:
    """Runs the command. `report` gets the journal once that has the exit code of `farm wrap`."""
    # The terminal is the command's, so there is no progress display.
    build = Build(services, "wrap", printable(shlex.join(words)), [Messages("farm: ")])
    build.usage.note_tree(Path.cwd())
    with ExitStack() as stack:
        shim = Shim(users_environment())
        stack.callback(shim.close)
        handler = CallHandler(build, options, FirstCallersToolkit(build, shim.folder).choose)
        on_thread_crash(handler.note_error)
        stack.callback(serve_forwarders(shim.socket, handler.answer).close, LAST_REPLY_SECONDS)
        child = Child(words, shim.env)

        def finish(journal: Journal) -> None:
            conclude(journal, child.status, handler.missing, is_interrupted=bool(child.signals))
            journal.notes = {f"Calls of {handler.calls.compiler}": list(handler.calls.lines())}
            report(journal)

        journal = build.run(
            partial(_wait_for_command, child, handler), finish=lambda own: None if own.error else finish(own)
        )
        handler.concluded.set()
        if not (journal.error or child.signals):
            return journal
        # The command outlasts a build that ends in an error. Its calls fail with the reason.
        if not isinstance(journal.error, Cancelled):
            child.wait()
        if isinstance(journal.error, Cancelled) or child.signals:
            child.interrupt()
            child.finish_off()
    finish(journal)
    briefly(build.save_conclusion)
    return journal


def _wait_for_command(child: Child, handler: CallHandler, build: Build) -> None:
    child.wait(or_until=build.over.is_set)
    if child.signals:
        child.interrupt()
        build.services.stop_retrying()
        raise Cancelled("Interrupted.")
    if handler.crash:
        raise handler.crash
    build.stop()
