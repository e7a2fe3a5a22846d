"""The progress bar, with the steps that have been running longest under it."""

import time

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from farm.journal import Journal, StepRecord, TargetRecord
from farm.report.formatting import full_name
from farm.report.progress import PlainProgress
from farm.system.text import duration, printable

MAX_RUNNING_SHOWN = 6


class BarProgress(PlainProgress):
    def __init__(self) -> None:
        super().__init__()
        console = Console(stderr=True, highlight=False)
        self.live = Live(console=console, get_renderable=self._render, transient=True, redirect_stdout=False)

    def target_settled(self, target: TargetRecord) -> None:
        """The bar says enough."""

    def ticked(self, journal: Journal) -> None:
        self.seconds_left = journal.build.seconds_left

    def said(self, text: str) -> None:
        self.live.console.print(Text(printable(text)), soft_wrap=True)

    def _render(self) -> RenderableType:
        top = Table.grid(padding=(0, 1))
        bar = ProgressBar(total=self.total or None, completed=self.done, width=20)
        top.add_row(bar, Text(f"{self.done:,}/{self.total:,}", "bold"), Text(self.status(), no_wrap=True))
        return Group(top, *map(_running_line, list(self.running.values())[:MAX_RUNNING_SHOWN]))


def _running_line(step: StepRecord) -> Text:
    seconds = time.time() - step.started if step.started else 0
    line = f"  {duration(seconds):>12}  {step.worker}  {full_name(step)}"
    return Text(printable(line), "dim", no_wrap=True, overflow="ellipsis")
