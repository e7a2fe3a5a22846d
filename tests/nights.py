"""Nightly files for tests, and what their runs report."""

import hashlib
import json
import tarfile
from pathlib import Path
from xml.etree import ElementTree

from tests.harness import git
from tests.trees import Demo

SOC = "ascend910b"
TAR = 'tar -cf "$FARM_NIGHTLY_RUN/kernels.tar" -C build/simulated/ascend910b/bin ascend910b config'


def small_tree(folder):
    """Add and Relu: six kernels for each SOC."""
    demo = Demo(folder)
    for ini in folder.glob("build/tbe/config/aic-*.ini"):
        sections = ini.read_text().split("\n\n")
        ini.write_text("\n\n".join(one for one in sections if one.startswith(("[Add]", "[Relu]"))))
    return demo


def start(site, *flags, file="nightly.toml", **env):
    return site.start("nightly", site.folder / file, "--simulate", "--json", *flags, **env)


def night(site, *flags, code=0, **env):
    summary = start(site, *flags, **env).wait(code).json
    return summary, Path(summary["run"])


def latest(site):
    return (site.folder / "archive/simulated/latest").resolve()


def manifest_of(run):
    return json.loads((run / "manifest.json").read_text())


def digests_in(package):
    with tarfile.open(package) as tar:
        files = (member for member in tar if member.isfile())
        return {file.name: hashlib.sha256(tar.extractfile(file).read()).hexdigest() for file in files}


def commit(tree, subject):
    git(tree, "init")
    git(tree, "add", "--all", "--", "*.cpp")
    git(tree, "commit", "--allow-empty", "-m", subject)


def write_nightly(folder, *trees, file="nightly.toml", **keys):
    def lines(table):
        return [f"{key} = {json.dumps(value, default=str)}" for key, value in table.items()]

    text = lines({"archive": "archive", **keys})
    for tree in trees:
        text += ["[[tree]]", *lines(tree)]
    (folder / file).write_text("\n".join(text))
    return folder / file


def changes(summary):
    """The kinds of change that a night had, each with its (scope, name) pairs."""
    kinds = {kind: found for kind, found in summary["changes"].items() if kind != "since" and found}
    return {kind: {(one["scope"], one["name"]) for one in found} for kind, found in kinds.items()}


def junit_cases(file, verdict):
    cases = ElementTree.parse(file).iter("testcase")
    return {case.get("name") for case in cases if case.find(verdict) is not None}
