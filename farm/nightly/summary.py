"""How a night ended, in the forms that the archive keeps."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from farm.journal import Journal
from farm.nightly.changes import Changes
from farm.report.html import report_html
from farm.report.junit import junit_xml
from farm.report.summary import summary_json, summary_text
from farm.report.trace import trace_json
from farm.system.text import printable

SUMMARY_TEXT = "summary.txt"
SUMMARY_JSON = "summary.json"
MAX_LINES = 20


@dataclass(frozen=True)
class NightlySummary:
    folder: Path
    journal: Journal
    changes: Changes

    @property
    def extra_json(self) -> dict[str, Any]:
        """What a night adds to the JSON of any build."""
        return {"run": str(self.folder), "changes": self.changes.as_json()}

    @property
    def changes_text(self) -> str:
        lines = []
        for title, entries in self.changes.notes().items():
            lines += [f"{title}:", *(f"    {entry}" for entry in entries[:MAX_LINES])]
            if len(entries) > MAX_LINES:
                lines.append(f"    and {len(entries) - MAX_LINES:,} more")
        return printable("\n".join([*lines, f"Report: {self.folder / 'report.html'}"]))

    def files(self) -> dict[str, str]:
        error = self.journal.build.error
        parts = [
            self.changes_text,
            summary_text(self.journal),
            *([f"error: {printable(error)}"] if error else []),
        ]
        return {
            SUMMARY_TEXT: "\n".join(parts) + "\n",
            SUMMARY_JSON: json.dumps(
                {"version": 1, **summary_json(self.journal), **self.extra_json}, indent=2
            ),
            "report.html": report_html(self.journal, self.changes.notes()),
            "junit.xml": junit_xml(self.journal),
            "trace.json": trace_json(self.journal),
        }
