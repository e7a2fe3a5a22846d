"""A build as one HTML file, and the templates that the web pages share with it."""

from typing import Any

import jinja2

from farm import __version__
from farm.journal import Journal
from farm.report import analysis, timeline
from farm.report.formatting import (
    ENDING_WORDS,
    STATE_WORDS,
    TIME_WORDS,
    describe_keys,
    describe_overdue,
    describe_silence,
    describe_time,
    describe_time_left,
    ending_of,
    logs_command,
    repro_command,
)
from farm.report.markup import Links, with_build_links, with_code
from farm.report.step_logs import readable
from farm.report.tables import BUILD_WORDS, describe_by_noun, describe_counts, describe_results, moment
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
        describe_results=describe_results,
        describe_by_noun=describe_by_noun,
        describe_keys=describe_keys,
        describe_overdue=describe_overdue,
        describe_silence=describe_silence,
        describe_time=describe_time,
        describe_time_left=describe_time_left,
        hosts_of_all=analysis.hosts_of_all,
        with_code=with_code,
        with_build_links=with_build_links,
        ending=ending_of,
        seconds_run=analysis.seconds_run,
        readable=readable,
        number="{:,}".format,
    )
    environment.globals.update(
        STATE_WORDS=STATE_WORDS,
        ENDING_WORDS=ENDING_WORDS,
        BUILD_WORDS=BUILD_WORDS,
        TIME_WORDS=TIME_WORDS,
        logs_command=logs_command,
        repro_command=repro_command,
        version=__version__,
    )
    return environment


def report_html(journal: Journal, *, is_in_its_run: bool = True) -> str:
    """A night's report links to those of other runs, if it lies beside them in the archive."""
    links = Links(journal, run="../{}/report.html" if is_in_its_run else "")
    return templates().get_template("report.html").render(report_facts(journal, links), link=None)


def report_facts(journal: Journal, links: Links) -> dict[str, Any]:
    work = journal.counted
    kinds = {step.kind for step in work}
    return {
        "build": journal.build,
        "noun": "step" if len(kinds) > 1 else "job" if "job" in kinds else "kernel",
        "total": len(work),
        "preparation": journal.preparation,
        "counts": journal.count(),
        "by_noun": journal.count_by_noun(),
        "keys": analysis.key_totals(work),
        "failures": analysis.alike(journal.failures),
        "skipped": [step for step in work if step.state == "skipped"],
        "notes": {links.title(title): list(map(links.line, lines)) for title, lines in journal.notes.items()},
        "running": journal.running,
        "stopped": journal.stopped,
        "retried": analysis.retried(journal),
        "undelivered": [t for t in journal.targets if t.delivery not in ("published", "unchanged")],
        "timeline": timeline.Timeline(journal),
        "ticks": timeline.ticks(journal.build.seconds),
        "slowest": analysis.slowest(journal),
        "cache": analysis.cache_use(journal),
    }


def _shown(value: Any) -> Any:
    """Markup, which is a subclass of str, is the templates' own."""
    return printable(value) if type(value) is str else value
