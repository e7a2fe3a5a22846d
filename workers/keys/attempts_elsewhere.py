"""The attempts at one batch's keys that other workers have reported, as the kernel's record has them."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

from farm.board.messages import KeyReport
from farm.journal import KeyOutcome
from workers.keys.kernel import Kernel


@dataclass
class _Attempt:
    index: int
    worker: str
    # When it was last heard of, and since when its slot has been free.
    heard: float = 0
    ended: float | None = None


class AttemptsElsewhere:
    def __init__(self, kernel: Kernel, numbers: Sequence[str]) -> None:
        self._kernel, self._host, self._numbers = kernel, kernel.host, numbers
        # By token.
        self._open: dict[str, _Attempt] = {}
        self._known_tokens: set[str] = set()

    def __len__(self) -> int:
        return len(self._open)

    def hear(self, report: KeyReport) -> bool:
        """Returns whether this is the attempt's first report. Any report may be lost."""
        token, now = report.token, self._host.now()
        until = now - (report.age or 0)
        if is_first := token not in self._known_tokens:
            self._known_tokens.add(token)
            self._open[token] = _Attempt(report.index, report.worker)
            number = self._numbers[report.index]
            self._kernel.record.begin(token, report.worker, report.slot, until - report.seconds, key=number)
        if attempt := self._open.get(token):
            attempt.heard, attempt.ended = now, None if report.age is None else until
            self._kernel.log.add(token, report.log)
        return is_first

    def workers_on(self, indexes: Container[int]) -> set[str]:
        return {attempt.worker for attempt in self._open.values() if attempt.index in indexes}

    def token_of(self, worker: str, index: int) -> str | None:
        found = (token for token, one in self._open.items() if (one.worker, one.index) == (worker, index))
        return next(found, None)

    def end(self, token: str, outcome: KeyOutcome) -> None:
        if attempt := self._open.pop(token, None):
            # A worker that lives reports each tick.
            latest = min(self._host.now(), attempt.heard + 2 * self._host.tick)
            self._kernel.record.end(token, latest if attempt.ended is None else attempt.ended, outcome)

    def stop_all_but(self, needed: Container[int]) -> None:
        self._stop(lambda attempt: attempt.index not in needed)

    def stop_silent(self) -> None:
        self._stop(lambda attempt: self._host.now() - attempt.heard > self._host.lease)

    def _stop(self, condition: Callable[[_Attempt], bool]) -> None:
        for token, attempt in list(self._open.items()):
            if condition(attempt):
                self.end(token, "stopped")
                self._kernel.stops.append((attempt.worker, token))
