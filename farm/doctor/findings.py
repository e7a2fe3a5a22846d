"""What a check found, and how it is shown."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from pydantic import BaseModel

from farm.errors import Exit, FarmError
from farm.system.logging import redact
from farm.system.text import counted, printable

Level = Literal["ok", "warning", "problem"]


class CheckResult(BaseModel):
    # Such as "redis.eviction". Scripts may rely on it, and not on the text.
    check: str
    level: Level = "ok"
    text: str
    fix: str = ""
    exit_code: Exit = Exit.OK

    def line(self) -> str:
        first, _, rest = printable(self.text + (f"\nfix: {self.fix}" if self.fix else "")).partition("\n")
        label = self.level if self.level == "ok" else self.level.upper()
        return f"{label:8}{self.check:22}{first}\n{textwrap.indent(rest, ' ' * 30)}".rstrip()


def ok(check: str, text: str) -> CheckResult:
    return CheckResult(check=check, text=text)


def warning(check: str, text: str, fix: str) -> CheckResult:
    return CheckResult(check=check, level="warning", text=text, fix=fix)


def problem(check: str, text: str, fix: str, code: Exit = Exit.FARM) -> CheckResult:
    return CheckResult(check=check, level="problem", text=text, fix=fix, exit_code=code)


def guarded(check: str, findings: Iterable[CheckResult]) -> Iterator[CheckResult]:
    """An error ends this one check, as a problem. The farm's own errors have their fix in their text."""
    try:
        yield from findings
    except FarmError as error:
        yield problem(check, redact(str(error)), "", error.exit_code)
    except OSError as error:
        yield problem(check, str(error), "Fix that path's owner, mode or disk, or name another place.")


def softened(findings: Iterable[CheckResult]) -> Iterator[CheckResult]:
    """For what only a compile host needs, on a host that may only submit."""
    for found in findings:
        yield warning(found.check, found.text, found.fix) if found.exit_code == Exit.FARM else found


def summary_line(findings: Sequence[CheckResult]) -> str:
    levels = Counter(found.level for found in findings)
    problems, warnings = counted(levels["problem"], "problem"), counted(levels["warning"], "warning")
    return f"{counted(len(findings), 'check')}: {problems}, {warnings}."
