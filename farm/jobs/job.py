"""One job, with its placeholders filled in and its inputs found."""

from dataclasses import dataclass
from pathlib import Path

from farm.board.messages import CANN_LABEL


@dataclass(frozen=True)
class Job:
    name: str
    # The job file, as an absolute path. The sandbox mirrors its folder, and all paths below start there.
    file: Path
    command: tuple[str, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    env: dict[str, str]
    cwd: str | None
    requires: tuple[str, ...]
    # None for that of the build.
    toolkit: str | None
    optional: bool
    cores: int
    devices: int
    # Zero if it is to be learned.
    memory: int
    timeout: float | None
    cache: bool
    fingerprint: tuple[str, ...]
    on_every_host: bool
    after: tuple[str, ...]
    when: str
    # The folder in which each job that it waits for gets a folder of its own.
    collect: str | None

    @property
    def waits_for_toolkit(self) -> bool:
        """An optional job is skipped rather than waited for."""
        return CANN_LABEL in self.requires and not self.optional
