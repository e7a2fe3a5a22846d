"""Queues the kernels that a command is likely to ask for, so that its `make -j` does not limit the farm.

Whatever is wrong with a guess is told to the caller that asks for that kernel, if one does.
"""

import os
import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from farm.cann.actions import Recipe
from farm.cann.inputs.caller import MAIN_SOURCE_VARIABLE
from farm.cann.plan.command_lists import COMPILE_COMMANDS, listed_args
from farm.cann.plan.invocation import Invocation, NotUnderstood, parse_invocation
from farm.cann.plan.launchers import guessed_args, launchers_beside
from farm.coordinator.build import BuildOver
from farm.coordinator.graph import Step
from farm.errors import FarmError
from farm.kernels.steps import KernelSteps
from farm.system.files import Stamp, stamp
from farm.system.throttle import CpuThrottle
from farm.wrap.requests import KernelRequests, Request, has_failed

RETRY_SECONDS = 0.25
# The share of one core that may go to looking again at operators whose sources were not complete.
RETRYING_SHARE = 0.05


@dataclass(eq=False)
class _Operator:
    """The expected calls of one script."""

    script: Path
    calls: list[list[str]]
    # The recipe that the last scan of its sources gave.
    seen: Recipe | None = None
    # The recipe that its kernels were last queued with.
    recipe: Recipe | None = None
    steps: list[Step] = field(default_factory=list)

    @property
    def is_incomplete(self) -> bool:
        """Whether to scan its sources again. A guess can fail while they are still being copied."""
        return self.recipe is None or any(map(has_failed, self.steps))


@dataclass
class _Listing:
    """A command list, or a folder of launchers."""

    # The list, or one of the launchers, by which to tell that it has been written again.
    file: Path
    file_stamp: Stamp | None
    # A project that has launchers copies each operator's sources while others are being compiled.
    has_launchers: bool
    latest: Request
    operators: dict[Path, _Operator]


class CompileAhead:
    def __init__(self, requests: KernelRequests, on_crash: Callable[[Exception], object]) -> None:
        self._requests, self._on_crash = requests, on_crash
        self._calls: queue.SimpleQueue[tuple[Request, KernelSteps]] = queue.SimpleQueue()
        self._listings: dict[Path, _Listing] = {}
        threading.Thread(target=self._run, name="ahead", daemon=True).start()

    def follow(self, request: Request, scan: KernelSteps) -> None:
        self._calls.put((request, scan))

    def _run(self) -> None:
        try:
            self._guess()
        except Exception as error:
            self._on_crash(error)

    def _guess(self) -> None:
        retrying = CpuThrottle(RETRYING_SHARE, RETRY_SECONDS)
        with suppress(BuildOver):
            while not self._requests.is_closed:
                with suppress(queue.Empty, FarmError, OSError):
                    self._learn(*self._calls.get(timeout=retrying.seconds_until_due))
                if retrying.is_due:
                    with retrying.running():
                        for listing in self._listings.values():
                            self._queue_incomplete(listing)

    def _learn(self, request: Request, scan: KernelSteps) -> None:
        invocation = request.invocation
        commands = invocation.output.parent.parent / "opc_cmd" / COMPILE_COMMANDS
        place = commands if commands.is_file() else invocation.input_json.parent
        listing = self._listings.get(place)
        if is_new := listing is None or stamp(listing.file) != listing.file_stamp:
            listing = _read_list(commands, request) if place == commands else _read_launchers(request)
        if listing is None:
            return
        self._listings[place], listing.latest = listing, request
        # A call shows what its operator really reads, which an earlier guess may have missed.
        if own := listing.operators.get(invocation.script):
            self._queue(own, request, scan)
        if is_new:
            self._queue_incomplete(listing)

    def _queue_incomplete(self, listing: _Listing) -> None:
        request = listing.latest
        # The main source that the caller names is its own operator's, and would mislead the others.
        variables = {name: v for name, v in request.caller.variables.items() if name != MAIN_SOURCE_VARIABLE}
        request = request._replace(caller=replace(request.caller, variables=variables))
        scan = cache(lambda: self._requests.fresh_scan(request))
        for operator in listing.operators.values():
            if operator.is_incomplete and os.path.isfile(operator.script):
                with suppress(FarmError, OSError):
                    before, operator.seen = operator.seen, scan().recipe(operator.script)
                    if operator.seen == before or not listing.has_launchers:
                        self._queue(operator, request, scan())

    def _queue(self, operator: _Operator, request: Request, scan: KernelSteps) -> None:
        if (recipe := scan.recipe(operator.script)) != operator.recipe:
            calls = list(_understood(operator.calls, request))
            if kernels := [kernel for call in calls for kernel in call.kernels]:
                operator.steps = self._requests.place(scan, calls[0], kernels, is_guess=True)
            operator.recipe = recipe


def _read_list(path: Path, request: Request) -> _Listing:
    return _Listing(path, stamp(path), False, request, _by_script(listed_args(path), request.caller.cwd))


def _read_launchers(request: Request) -> _Listing | None:
    if not (launchers := launchers_beside(request.invocation)):
        return None
    calls = (args for one in launchers for args in guessed_args(one, request.program, request.invocation))
    return _Listing(launchers[0], stamp(launchers[0]), True, request, _by_script(calls, request.caller.cwd))


def _by_script(calls: Iterable[list[str]], cwd: Path) -> dict[Path, _Operator]:
    by_word: dict[str, list[list[str]]] = defaultdict(list)
    for args in filter(None, calls):
        by_word[args[0]].append(args)
    operators = (_Operator(Path(os.path.realpath(cwd / word)), own) for word, own in by_word.items())
    return {operator.script: operator for operator in operators}


def _understood(calls: Iterable[list[str]], like: Request) -> Iterator[Invocation]:
    for args in calls:
        with suppress(NotUnderstood):
            if (call := parse_invocation(args, like.caller.cwd)).soc == like.invocation.soc:
                yield call
