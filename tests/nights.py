"""Nightly files for tests, and what their runs report."""

import json
from xml.etree import ElementTree


def write_nightly(folder, *trees, **keys):
    def lines(table):
        return [f"{key} = {json.dumps(value, default=str)}" for key, value in table.items()]

    text = lines({"archive": "archive", **keys})
    for tree in trees:
        text += ["[[tree]]", *lines(tree)]
    (folder / "nightly.toml").write_text("\n".join(text))
    return folder / "nightly.toml"


def changes(summary):
    """The kinds of change that a night had, each with its (scope, name) pairs."""
    kinds = {kind: found for kind, found in summary["changes"].items() if kind != "since" and found}
    return {kind: {(one["scope"], one["name"]) for one in found} for kind, found in kinds.items()}


def junit_cases(file, verdict):
    cases = ElementTree.parse(file).iter("testcase")
    return {case.get("name") for case in cases if case.find(verdict) is not None}
