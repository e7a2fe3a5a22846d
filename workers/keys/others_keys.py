"""The tiling keys that this worker has taken from other workers' kernels, and its reports on them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from farm.board.messages import Claim, Fault, KeyReport, Notice, OthersBatch, OthersNews
from workers.capacity import Share
from workers.keys.attempt import Host, KeyEnd, KeyProcess

MAX_KILLS_IN_A_ROW = 8


class OthersWork(Protocol):
    """Each call returns at once. The slot loop makes the calls `ended` and `saved` later."""

    def start(
        self, index: int, ended: Callable[[KeyEnd], None], saved: Callable[[Exception | None], None]
    ) -> KeyProcess:
        """A key that ends with no error is then saved."""

    def hurry(self) -> None:
        """Saves the keys that have ended, without waiting for more."""

    def fault_of(self, error: Exception) -> tuple[Fault, str]: ...

    def remove(self) -> None: ...


@dataclass
class _Key:
    index: int
    share: Share
    slot: int
    began: float
    process: KeyProcess
    ended: float | None = None
    # How much of its output has been reported.
    reported: int = 0
    is_called_off: bool = False

    def call_off(self) -> None:
        self.is_called_off = True
        self.process.stop()


@dataclass
class _Batch:
    claimed: OthersBatch
    work: OthersWork
    # By token. A key stays until it is saved.
    keys: dict[str, _Key] = field(default_factory=dict)
    reports: list[KeyReport] = field(default_factory=list)
    # A key has ended, and none has started since.
    may_have_run_out: bool = False
    has_ended: bool = False
    # Otherwise a host that fails at once would use up the whole batch.
    is_barred: bool = False
    kills_in_a_row: int = 0


class OthersKeys:
    def __init__(self, host: Host, new_work: Callable[[OthersBatch], OthersWork]) -> None:
        self._host, self._new_work = host, new_work
        self._batches: dict[str, _Batch] = {}

    def __bool__(self) -> bool:
        return bool(self._batches)

    @property
    def is_busy(self) -> bool:
        return any(batch.keys or batch.reports for batch in self._batches.values())

    @property
    def has_failure(self) -> bool:
        return any(batch.is_barred and batch.reports for batch in self._batches.values())

    def start(self, claim: Claim) -> None:
        assert claim.batch
        assert claim.index is not None
        if not (batch := self._batches.get(claim.batch.id)):
            batch = self._batches[claim.batch.id] = _Batch(claim.batch, self._new_work(claim.batch))
        kernel = claim.batch.ticket.name
        share = Share(claim.build, claim.needs, claim.memory, claim.interactive, kernel, is_key=True)
        slot, token = self._host.capacity.take(share), claim.token
        ended, saved = partial(self._ended, batch, token), partial(self._saved, batch, token)
        process = batch.work.start(claim.index, ended, saved)
        batch.keys[token] = _Key(claim.index, share, slot, self._host.now(), process)
        batch.may_have_run_out = batch.has_ended = False
        batch.reports.append(self._report(token, batch.keys[token]))

    def stop(self, token: str) -> None:
        for batch in self._batches.values():
            if key := batch.keys.get(token):
                key.call_off()

    def hurry(self, *, is_tick: bool) -> None:
        """For when the slots have been filled. If no more keys come, their kernel is waiting for these."""
        for batch in self._batches.values():
            # Until a tick, they wait for those that still run, so that one check of the toolkit serves all.
            if batch.may_have_run_out and (
                is_tick or all(key.ended is not None for key in batch.keys.values())
            ):
                batch.may_have_run_out = False
                batch.work.hurry()

    def news(self, *, is_tick: bool) -> list[OthersNews]:
        """The reports are given once. A key whose report is lost is compiled again."""
        news = []
        for batch in self._batches.values():
            reports, batch.reports = batch.reports, []
            if is_tick:
                reports += (self._report_with_output(token, key) for token, key in batch.keys.items())
            if reports or is_tick:
                notice = Notice(what="reports", batch=batch.claimed.id, reports=reports) if reports else None
                ticket = batch.claimed.ticket.id
                news.append(
                    OthersNews(ticket=ticket, id=batch.claimed.id, notice=notice, is_barred=batch.is_barred)
                )
        return news

    def drop(self, ended: Iterable[str]) -> None:
        for batch in [self._batches[name] for name in ended]:
            batch.has_ended = True
            for key in batch.keys.values():
                key.call_off()
            # Its kernel may start again elsewhere, and will then look for the keys that have ended.
            batch.work.hurry()
            self._remove_if_unused(batch)

    def _ended(self, batch: _Batch, token: str, end: KeyEnd) -> None:
        key = batch.keys[token]
        key.ended, batch.may_have_run_out = end.at, True
        self._host.capacity.release(key.share)
        if end.error:
            self._conclude(batch, token, end)

    def _saved(self, batch: _Batch, token: str, error: Exception | None) -> None:
        self._conclude(batch, token, KeyEnd(error=error))

    def _conclude(self, batch: _Batch, token: str, end: KeyEnd) -> None:
        report = self._report(token, key := batch.keys.pop(token))
        report.outcome = end.outcome
        batch.kills_in_a_row = batch.kills_in_a_row + 1 if end.outcome == "killed" else 0
        if end.error:
            is_chance = key.is_called_off or 0 < batch.kills_in_a_row < MAX_KILLS_IN_A_ROW
            batch.is_barred |= not is_chance
            report.fault, report.message = batch.work.fault_of(end.error)
        # A failure's diagnostic is left out. The kernel's own worker will say whether there is one.
        if end.outcome in ("timed_out", "killed", "stopped"):
            report.log = end.facts.log
        batch.reports.append(report)
        self._remove_if_unused(batch)

    def _remove_if_unused(self, batch: _Batch) -> None:
        if batch.has_ended and not batch.keys:
            del self._batches[batch.claimed.id]
            batch.work.remove()

    def _report(self, token: str, key: _Key) -> KeyReport:
        now = self._host.now()
        until, age = (now, None) if key.ended is None else (key.ended, now - key.ended)
        place = {"token": token, "index": key.index, "worker": self._host.name, "slot": key.slot}
        return KeyReport(**place, outcome="running", seconds=until - key.began, age=age)

    def _report_with_output(self, token: str, key: _Key) -> KeyReport:
        report, output = self._report(token, key), key.process.output()
        if len(output) > key.reported:
            report.log, key.reported = output, len(output)
        return report
