"""How a night ended, in the forms that the archive keeps."""

import json

from farm.journal import Journal
from farm.report.html import report_html
from farm.report.junit import junit_xml
from farm.report.summary import summary_json, summary_text
from farm.report.trace import trace_json
from farm.system.text import printable

SUMMARY_TEXT = "summary.txt"
SUMMARY_JSON = "summary.json"


def summary_files(journal: Journal) -> dict[str, str]:
    warnings = [f"warning: {printable(text)}" for text in journal.build.warnings]
    error = [f"error: {printable(journal.build.error)}"] if journal.build.error else []
    return {
        SUMMARY_TEXT: "\n".join([*warnings, summary_text(journal), *error]) + "\n",
        SUMMARY_JSON: json.dumps({"version": 1, **summary_json(journal)}, indent=2),
        "report.html": report_html(journal),
        "junit.xml": junit_xml(journal),
        "trace.json": trace_json(journal),
    }
