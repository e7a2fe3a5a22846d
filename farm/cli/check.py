"""`farm check`: lints a tree, and audits what was built from it."""

import sys
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from farm.cann.check.audit import audit
from farm.cann.check.findings import Finding, Findings
from farm.cann.check.lint import lint
from farm.cann.compiler.environment import toolkit_home
from farm.cann.inputs.sources import SourceScanner
from farm.cann.plan.plan import Plan, planners
from farm.cann.tree import find_tree
from farm.cli.common import options
from farm.cli.common.options import echo_json
from farm.cli.common.selection import selection_as_it_is
from farm.errors import Exit
from farm.kernels.output_paths import output_paths
from farm.publish.published import describe_toolkits, published_operators, shipping_warnings
from farm.store.snapshot import Snapshot
from farm.system.text import counted
from farm.toolkits import toolkit_script


@click.command("check")
@options.operators
@click.option("--built", is_flag=True, help="Also audit the output root for missing and stale kernels.")
@click.option("--output", metavar="DIR", help="The output root to audit; implies --built.")
@click.option("--strict", is_flag=True, help="Exit 1 on warnings too.")
@options.as_json
def command(built: bool, output: str | None, strict: bool, as_json: bool, **flags: Any) -> None:
    """Find what would stop a build or make its index wrong, with no compiler.

    Exits 1 if there is an error.

    \b
    Example:
      farm check --tree ops-math --soc ascend950 --built
    """
    settings = options.settings_from(flags)
    selection, warning = selection_as_it_is(flags, settings)
    request = selection.request
    tree = find_tree(request.root, settings.profile)
    chosen = planners(tree, request.socs, request.patterns, request.exclude)
    roots = output_paths(tree, [planner.soc for planner in chosen], output, simulate=False)
    scanner = SourceScanner(tree, Snapshot(), settings.extra_inputs, toolkit_home(toolkit_script(settings)))
    plans, findings = [], list[Finding]()
    for planner, root in zip(chosen, roots, strict=True):
        plan, found = lint(planner, scanner, selection.state)
        plans.append(plan)
        findings += found
        if built or output:
            findings += _audit_root(plan, root, scanner)
    if warning:
        findings.append(Finding("warning", "source", selection.soc, None, warning))
    counts = _counts(plans, findings)
    if as_json:
        echo_json(counts | {"findings": list(map(asdict, findings))})
    else:
        _print(findings, counts)
    sys.exit(Exit.FAILED if counts["errors"] or (strict and findings) else 0)


def _audit_root(plan: Plan, root: Path, scanner: SourceScanner) -> Findings:
    published = published_operators(root, plan.soc)
    findings = audit(plan, root, scanner, {folder: one.origin.sources for folder, one in published.items()})
    for text in shipping_warnings(published[one.folder] for one in plan.operators if one.folder in published):
        findings.warning("stale", None, text)
    if toolkits := describe_toolkits(published.values()):
        findings.error("stale", None, f"{root}: {toolkits}")
    return findings


def _counts(plans: list[Plan], findings: list[Finding]) -> dict[str, int]:
    operators = [operator for plan in plans for operator in plan.operators]
    severities = Counter(finding.severity for finding in findings)
    return {
        "operators": len(operators),
        "kernels": sum(len(operator.kernels) for operator in operators),
        "errors": severities["error"],
        "warnings": severities["warning"],
    }


def _print(findings: list[Finding], counts: dict[str, int]) -> None:
    """Errors come last, where a terminal leaves them in sight."""
    for finding in sorted(findings, key=lambda finding: finding.severity == "error"):
        label = click.style(finding.severity, fg="red" if finding.severity == "error" else "yellow")
        click.echo(f"{label} [{finding.kind}]: {finding.message}")
    click.echo(", ".join(counted(number, noun[:-1]) for noun, number in counts.items()))
