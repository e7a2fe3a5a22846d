"""The progress bar, with the steps that have been running longest under it."""

import time

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from farm.journal import StepRecord, TargetRecord
from farm.report.formatting import describe_keys, full_name
from farm.report.progress import PlainProgress
from farm.system.text import duration, printable

MAX_RUNNING_SHOWN = 6
MAX_WAITS_SHOWN = 3


class BarProgress(PlainProgress):
    def __init__(self) -> None:
        super().__init__()
        console = Console(stderr=True, highlight=False)
        self.live = Live(console=console, get_renderable=self._render, transient=True, redirect_stdout=False)

    def target_settled(self, target: TargetRecord) -> None:
        """The bar says enough."""

    def break_silence(self) -> None:
        """The bar moves."""

    def said(self, text: str) -> None:
        self.live.console.print(Text(printable(text)), soft_wrap=True)

    def _render(self) -> RenderableType:
        top = Table.grid(padding=(0, 1))
        bar = ProgressBar(total=self.total or None, completed=self.done + self.running_done, width=20)
        top.add_row(bar, Text(f"{self.done:,}/{self.total:,}", "bold"), Text(self.status(), no_wrap=True))
        keys = (
            [Text(printable(f"  tiling keys: {describe_keys(self.keys)}"), no_wrap=True)] if self.keys else []
        )
        waits = (
            Padding(Text(printable(wait.summary), "yellow"), (0, 2)) for wait in self.waits[:MAX_WAITS_SHOWN]
        )
        return Group(top, *waits, *keys, *map(_running_line, list(self.running.values())[:MAX_RUNNING_SHOWN]))


def _running_line(step: StepRecord) -> Text:
    seconds = step.seconds_until(time.time())
    keys = f"{step.tiling_keys.done:,}/{step.tiling_keys.total:,} keys  " if step.tiling_keys else ""
    line = f"  {duration(seconds):>12}  {step.worker}  {'overdue  ' * step.overdue}{keys}{full_name(step)}"
    return Text(printable(line), "yellow" if step.overdue else "dim", no_wrap=True, overflow="ellipsis")
