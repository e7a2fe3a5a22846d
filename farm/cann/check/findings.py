"""What `farm check` finds."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from farm.cann.plan.binary_json import InvalidKernels
from farm.errors import InputError

Severity = Literal["error", "warning"]
FindingKind = Literal["invalid", "source", "config", "index", "missing", "stale"]


@dataclass(frozen=True)
class Finding:
    """An error stops a build, or means that an output root is not what a build would leave."""

    severity: Severity
    kind: FindingKind
    soc: str
    operator: str | None
    message: str


class Findings(list[Finding]):
    """The findings for one SOC."""

    def __init__(self, soc: str) -> None:
        self._soc = soc

    def error(self, kind: FindingKind, operator: str | None, message: str) -> None:
        self.append(Finding("error", kind, self._soc, operator, message))

    def warning(self, kind: FindingKind, operator: str | None, message: str) -> None:
        self.append(Finding("warning", kind, self._soc, operator, message))

    @contextmanager
    def catching(self, kind: FindingKind, operator: str | None) -> Iterator[None]:
        """Records what would have ended a build, and carries on."""
        try:
            yield
        except InputError as error:
            for message in error.problems if isinstance(error, InvalidKernels) else [str(error)]:
                self.error(kind, operator, message)
