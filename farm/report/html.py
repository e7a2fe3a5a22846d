"""A build as one HTML file, and the templates that the web pages share with it."""

from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from farm import __version__
from farm.journal import Journal
from farm.report import analysis, timeline
from farm.report.formatting import STATE_WORDS, describe_keys, repro_command
from farm.report.tables import BUILD_WORDS, describe_counts, moment
from farm.system.text import counted, duration, printable, size


def templates(*packages: str) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(name) for name in (*packages, "farm.report")]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_shown,
    )
    environment.filters.update(
        duration=duration,
        size=size,
        counted=counted,
        moment=moment,
        describe_counts=describe_counts,
        describe_keys=describe_keys,
        number="{:,}".format,
    )
    environment.globals.update(
        STATE_WORDS=STATE_WORDS,
        BUILD_WORDS=BUILD_WORDS,
        repro_command=repro_command,
        version=__version__,
    )
    return environment


def report_html(journal: Journal, notes: Mapping[str, Sequence[str]]) -> str:
    return templates().get_template("report.html").render(report_facts(journal), notes=notes, link=None)


def report_facts(journal: Journal) -> dict[str, Any]:
    work = journal.work
    kinds = {step.kind for step in work}
    return {
        "build": journal.build,
        "noun": "step" if len(kinds) > 1 else "job" if "job" in kinds else "kernel",
        "total": len(work),
        "counts": journal.count(),
        "keys": analysis.key_totals(work),
        "failures": analysis.alike(journal.failures),
        "skipped": [step for step in work if step.state == "skipped"],
        "running": sorted((s for s in work if s.state == "running"), key=lambda step: step.started or 0),
        "undelivered": [t for t in journal.targets if t.delivery not in ("published", "unchanged")],
        "host_rows": timeline.host_rows(journal),
        "ticks": timeline.ticks(journal.build.seconds),
        "slowest": analysis.slowest(journal),
        "cache": analysis.cache_use(journal),
    }


def _shown(value: Any) -> Any:
    """Markup, which is a subclass of str, is the templates' own."""
    return printable(value) if type(value) is str else value
