"""`farm doctor`: checks a host or a submitter, and says how to fix what it finds."""

import json
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import click

from farm.cli.common import options
from farm.cli.common.build import run_build
from farm.cli.common.selection import select, services_for, title
from farm.doctor.findings import CheckResult, guarded, summary_line
from farm.doctor.trial import Trial
from farm.journal import exit_code
from farm.settings import Settings


@click.command("doctor")
@click.option("--tree", type=options.PATH, metavar="DIR", help="Also compile one kernel of this tree.")
@options.words("--soc", help="SOCs that the workers must have. The kernel is the first one's.")
@options.words("--ops", help="Choose the kernel among these operators. [one that needs the tiling library]")
@click.option("--toolkit-env", metavar="FILE", help="The toolkit's set_env.sh. [this environment]")
@options.real_toolkit
@click.option("--simulate", is_flag=True, help="Check with the simulated compiler.")
@options.local
@options.as_json
def command(**flags: Any) -> None:
    """Check this host, its toolkit, Redis, the store and the workers, and give the fix for each finding.

    With --tree it compiles one kernel, publishes nothing, and reports all that the compiler got and did.

    \b
    Example:
      farm doctor --tree ops-math --toolkit-env /usr/local/Ascend/cann/set_env.sh
    """
    from farm.doctor.checks import Checks

    if flags["ops"] and not flags["tree"]:
        raise click.UsageError("--ops chooses the kernel to compile, so it needs --tree.")
    settings = options.settings_from(flags)
    trial = Trial(select(flags, settings)[1].plans) if flags["tree"] else None
    checks = Checks(settings, flags["soc"], simulate=flags["simulate"])
    findings = _shown(checks.findings(), flags)
    if trial:
        tried = list(guarded("compile", _compile(trial, flags, settings)))
        if trial.report and not flags["as_json"]:
            click.echo(f"\n{trial.report.text()}\n")
        findings += _shown(tried, flags)
    click.echo(_as_json(findings, trial) if flags["as_json"] else f"\n{summary_line(findings)}")
    sys.exit(exit_code(found.exit_code for found in findings))


def _compile(trial: Trial, flags: options.Flags, settings: Settings) -> Iterator[CheckResult]:
    services = services_for([trial.plan], flags, settings)
    journal = run_build(
        services, "doctor", title(trial.plan.tree.root, services.socs, flags), trial.produce, {}
    )
    yield from trial.findings(journal, services.store)


def _shown(findings: Iterable[CheckResult], flags: options.Flags) -> list[CheckResult]:
    """Prints each as it comes, since a check can take seconds."""
    seen = []
    for found in findings:
        seen.append(found)
        if not flags["as_json"]:
            click.echo(found.line())
    return seen


def _as_json(findings: list[CheckResult], trial: Trial | None) -> str:
    report = {
        "version": 1,
        "exit_code": exit_code(found.exit_code for found in findings),
        "findings": [found.model_dump(mode="json") for found in findings],
        "compile": trial.report.model_dump() if trial and trial.report else None,
    }
    return json.dumps(report, indent=2)
