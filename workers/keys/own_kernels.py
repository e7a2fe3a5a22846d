"""This worker's kernels that have come to their tiling keys: what they offer to do, and tell the board."""

from collections import defaultdict
from collections.abc import Mapping

from farm.board.messages import FRONT, KernelNews, KernelStatus, Notice, Room
from farm.store.tiling_keys import KeyFacts
from workers.execute.execution import Abandoned
from workers.keys.batch import Batch, BatchWork, Choice
from workers.keys.kernel import Kernel


class OwnKernels:
    def __init__(self) -> None:
        # Each with its latest batch.
        self._kernels: dict[Kernel, Batch | None] = {}
        # Those of which the board shows a batch.
        self._shown: set[Kernel] = set()

    def __bool__(self) -> bool:
        return bool(self._kernels)

    def add(self, kernel: Kernel) -> None:
        self._kernels.setdefault(kernel, None)

    def add_batch(self, kernel: Kernel, work: BatchWork, cached: Mapping[int, KeyFacts], memory: int) -> None:
        self._kernels[kernel] = Batch(kernel, work, cached, memory)

    def give_up(self, kernel: Kernel, error: Exception | None = None) -> None:
        """Ends its batch, if that has not ended."""
        if batch := self._batches().get(kernel):
            batch.fail(error or Abandoned())

    def remove(self, kernel: Kernel) -> None:
        """Its last batch has ended."""
        self._kernels.pop(kernel, None)
        self._shown.discard(kernel)
        kernel.end()

    def choices(self, room: Room) -> list[Choice]:
        """Of each build, the best that has the memory. And before it, the best that has to be waited for."""
        by_build: dict[str, list[Choice]] = defaultdict(list)
        for kernel, batch in self._batches().items():
            by_build[kernel.share.build] += batch.choices()
        fitting, waiting = [], []
        for choices in by_build.values():
            choices.sort(key=lambda choice: -choice.work.rank)
            fitting += [choice for choice in choices if choice.work.memory <= room.memory][:1]
            waiting += [
                one for one in choices[:1] if one.work.memory > room.memory and one.work.rank >= FRONT
            ]
        if not room.idle:
            return waiting + fitting
        # Nothing that could free memory runs. If none fits, one has to try with what there is.
        return fitting or [one._replace(work=one.work._replace(memory=room.memory)) for one in waiting]

    def hear(self, notice: Notice) -> None:
        for batch in self._batches().values():
            if batch.id == notice.batch:
                if notice.what == "wanted":
                    batch.share_files()
                for report in notice.reports:
                    batch.hear(report)

    def repeat_overdue(self) -> bool:
        return any([batch.repeat_overdue() for batch in self._batches().values()])  # noqa: C419 - for each

    def news(self, *, is_tick: bool) -> dict[Kernel, KernelNews]:
        """What cannot wait. At a tick, all that there is to say."""
        news, batches = {}, self._batches()
        for kernel in self._kernels:
            batch = batches.get(kernel)
            if not (is_tick or kernel.stops or (batch.has_news if batch else kernel in self._shown)):
                continue
            if batch and is_tick:
                batch.read_output()
            news[kernel] = KernelNews(
                ticket=kernel.ticket.id,
                token=kernel.token,
                batch=batch.offer() if batch else None,
                stops=kernel.stops,
                progress=kernel.record.progress(kernel.host.now()) if is_tick else None,
            )
        return news

    def note_told(self, told: Mapping[Kernel, KernelNews], statuses: Mapping[str, KernelStatus]) -> None:
        batches = self._batches()
        for kernel, news in told.items():
            kernel.stops = []
            (self._shown.add if news.batch else self._shown.discard)(kernel)
            if news.progress:
                kernel.record.note_told(news.progress)
            if status := statuses.get(kernel.token):
                kernel.share.build, kernel.share.interactive = status.build, status.interactive
            if batch := batches.get(kernel):
                batch.note_offered(news.batch, status.waiting if status else 0)

    def _batches(self) -> dict[Kernel, Batch]:
        return {kernel: batch for kernel, batch in self._kernels.items() if batch and not batch.is_over}
