"""Plants users' files, links, second builds and kills in every kind of folder that farm writes."""

import hashlib
import json
import os
import random
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.job_files import shell, write_jobs
from tests.nights import SOC, TAR, small_tree, write_nightly

# The command, killed before its n-th rename. A user may also save a file just as its folder is swapped.
FARM = """
import os, signal, sys
from farm.cli.main import main

renames_left, late_file = int(sys.argv.pop(1)), sys.argv.pop(1)

def counting(real):
    def rename(source, target):
        global renames_left, late_file
        if ".farm" in str(source) + str(target):
            if late_file and os.path.abspath(source) == os.path.dirname(late_file):
                open(late_file, "w").write(os.path.basename(late_file))
                open(f"was-saved-{os.path.basename(late_file)}", "w").close()
                late_file = ""
            if (renames_left := renames_left - 1) == 0:
                os.kill(os.getpid(), signal.SIGKILL)
        real(source, target)
    return rename

os.rename, os.replace = counting(os.rename), counting(os.replace)
if sys.version_info < (3, 11):
    import pathlib
    pathlib.Path.rename = lambda path, target: os.rename(path, target)
main()
"""
SEEDS = [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 6))]


def assert_equals_its_manifest(folder):
    entries = [json.loads(path.read_text()) for path in (folder / ".farm/manifest").rglob("*.json")]
    assert any("files" in entry for entry in entries)
    for entry in entries:
        listed = entry.get("files", {})
        inside = (path for name in entry.get("folders", ()) for path in (folder / name).rglob("*"))
        paths = {*listed, *(str(path.relative_to(folder)) for path in inside if not path.is_dir())}
        assert {path: hashlib.sha256((folder / path).read_bytes()).hexdigest() for path in paths} == listed


class Kind:
    """Its `places` are where a user may keep a file, and its `swapped` those that farm replaces whole."""

    def __init__(self, site):
        self.site, self.ops = site, small_tree(site.folder / "ops")
        make = "mkdir -p sub; cp in sub/made; cp in made; ! grep -q fail in"
        self.jobs = write_jobs(
            site.folder / "jobs.toml", shell("make", make, inputs=["in"], outputs=["**/made"])
        )
        write_nightly(site.folder, {"path": "ops", "socs": [SOC], "package": TAR}, jobs="jobs.toml", keep=1)

    def edit(self, text):
        self.ops.edit("add/add.cpp", f"// {text}")
        (self.site.folder / "in").write_text(text)

    def written(self, summary):
        return [Path(output) for output in summary["outputs"]]


class Root(Kind):
    def command(self, chance):
        return ["submit", *self.ops.flags, *chance.choice([[], ["--dump-cce"]])]

    def swapped(self):
        return [self.ops.root / SOC / "add"]

    def places(self):
        names = ["", SOC, f"{SOC}/relu", f"{SOC}/add/sub", f"config/{SOC}", "build_logs", "kernel_metas"]
        return [*self.swapped(), *(self.ops.root / name for name in names)]


class Jobs(Kind):
    def command(self, chance):
        return ["run", self.jobs, "--output", "out"]

    def swapped(self):
        return [self.site.folder / "out/make"]

    def places(self):
        names = ["", "make", "make/sub", "job_logs", "job_logs/make.failed"]
        return [self.site.folder / "out" / name for name in names]


class Archive(Root):
    def command(self, chance):
        return ["nightly", "nightly.toml", "--simulate"]

    def places(self):
        archive = self.site.folder / "archive/simulated"
        return [
            archive,
            *(run / name for run in archive.glob("2*") for name in ("", "logs", "jobs/jobs/make")),
        ]

    def written(self, summary):
        return [self.ops.root, (Path(summary["run"]).parent / "latest").resolve()]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", [Root, Jobs, Archive])
def test_no_planted_file_is_lost_and_exit_0_means_that_the_folder_equals_its_manifest(site, kind, seed):
    chance, kind, planted = random.Random(seed), kind(site), []
    site.redis()
    site.worker("a", "--simulate", "--soc", SOC, "--slots", 2)

    def start(renames=-1, late_file=""):
        words = [*kind.command(chance), "--json", "--junit", "out/junit.xml"]
        return site.spawn([sys.executable, "-c", FARM, renames, late_file, *words])

    def plant(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        if chance.random() < 0.3:
            path.symlink_to(path.name)
        else:
            path.write_text(path.name)
        planted.append(path)

    def is_at(path):
        return (os.readlink(path) if path.is_symlink() else path.read_text()) == path.name

    def run_to_its_end():
        """The user moves away what farm refuses or names."""
        while (build := start().wait(None)).popen.returncode:
            assert all(map(is_at, planted))
            named = [path for path in planted if path.name in build.output]
            assert named, build.output
            for path in named:
                planted.remove(path)
                planted.append(path.rename(site.folder / path.name))
        return build

    def check(build):
        assert all(map(is_at, planted))
        assert ElementTree.parse(site.folder / "out/junit.xml").find(".//testcase") is not None
        for folder in kind.written(build.json):
            assert_equals_its_manifest(folder)

    kind.edit("first")
    check(run_to_its_end())
    for number, event in enumerate(chance.sample(["kill", "late file", "second build", "failure"] * 2, 6)):
        plant(chance.choice(kind.places()) / f"planted-{number}.json")
        kind.edit(f"{number} {event}")
        late_file = chance.choice(kind.swapped()) / f"late-{number}" if event in ("kill", "late file") else ""
        builds = [start(chance.randrange(1, 16) if event == "kill" else -1, late_file)]
        if event == "second build":
            builds.append(start())
        codes = [build.wait(None).popen.returncode for build in builds]
        assert set(codes) <= {0, 1, 2, 3, -9} and not any("bug in farm" in one.output for one in builds)
        if late_file and (site.folder / f"was-saved-{late_file.name}").exists():
            assert codes != [0]
            planted.append(late_file)
        if codes == [0]:
            check(builds[0])
        kind.edit(f"{number} mended")
        check(run_to_its_end())
