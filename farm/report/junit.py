"""A build as JUnit XML: a suite for each SOC or job file, and a case for each kernel or job."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime, timezone
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from farm.journal import SUCCEEDED, UNSUCCESSFUL, BuildRecord, Journal, StepRecord, StepState
from farm.report.formatting import STATE_WORDS
from farm.report.summary import failure_text
from farm.system.text import printable

_VERDICTS: dict[StepState, str] = {"failed": "failure", "timed_out": "failure", "error": "error"}
_COUNTED = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def junit_xml(journal: Journal) -> str:
    build = journal.build
    cases: dict[str, list[Element]] = defaultdict(list)
    for step in journal.steps.values():
        if not step.is_auxiliary or step.state in UNSUCCESSFUL:
            cases[step.scope].append(_case(build, step))
    if build.error:
        cases["farm"].append(_build_error(build))
    if not cases:
        # Jenkins takes a file with no case for a failure.
        cases["farm"].append(Element("testcase", classname="farm", name="nothing to build", time="0.000"))
    everything = [case for suite in cases.values() for case in suite]
    name = printable(f"farm {build.command} {build.title}".strip())
    root = Element("testsuites", _totals(everything), name=name, time=f"{build.seconds:.3f}")
    root.extend(_suite(build, scope, suite) for scope, suite in cases.items())
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, "unicode")}\n'


def _suite(build: BuildRecord, scope: str, cases: Sequence[Element]) -> Element:
    started = datetime.fromtimestamp(build.started, timezone.utc).strftime("%Y-%m-%dT%H:%M:%S")
    seconds = sum(float(case.attrib["time"]) for case in cases)
    suite = Element(
        "testsuite", _totals(cases), name=printable(scope), timestamp=started, time=f"{seconds:.3f}"
    )
    properties = SubElement(suite, "properties")
    facts = {
        "build": build.id,
        "toolkit": ", ".join(build.all_toolkits),
        "simulated": str(build.simulated).lower(),
    }
    for name, value in facts.items():
        SubElement(properties, "property", name=name, value=value)
    suite.extend(cases)
    return suite


def _totals(cases: Sequence[Element]) -> dict[str, str]:
    counts = {name: sum(case.find(tag) is not None for case in cases) for name, tag in _COUNTED.items()}
    return {name: str(number) for name, number in {"tests": len(cases), **counts}.items()}


def _case(build: BuildRecord, step: StepRecord) -> Element:
    case = Element(
        "testcase",
        classname=printable(f"{step.scope}.{step.target}"),
        name=printable(step.name),
        time=f"{0 if step.state == 'cached' else step.seconds:.3f}",
    )
    message = printable(": ".join(filter(None, [STATE_WORDS[step.state], step.message])))
    if step.state in _VERDICTS:
        verdict = SubElement(case, _VERDICTS[step.state], type=step.state, message=message)
        verdict.text = failure_text(build.id, [step])
    elif step.state not in SUCCEEDED:
        SubElement(case, "skipped", message=message)
    elif step.state == "cached":
        SubElement(case, "system-out").text = "cached"
    return case


def _build_error(build: BuildRecord) -> Element:
    case = Element("testcase", classname="farm", name=build.command, time="0.000")
    message = printable(build.error)
    SubElement(case, "error", type=build.state, message=message.partition("\n")[0]).text = message
    return case
