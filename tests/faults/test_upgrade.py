"""This code beside the first release, which is taken from git."""

import shutil
import subprocess
from pathlib import Path

import pytest

from farm.board.messages import PROTOCOL
from tests.faults.farm_under_test import ONE, THREE, logged
from tests.harness import RedisServer, unavailable, wait_for
from tests.job_files import contents, counts, output_of, shell, write_jobs
from tests.nights import SOC, TAR, changes, latest, night, small_tree, write_nightly

FIRST_RELEASE = "e6c8c6c"
PROJECT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def first_release(tmp_path_factory):
    found = subprocess.run(["git", "rev-parse", "--verify", FIRST_RELEASE], cwd=PROJECT, capture_output=True)
    if found.returncode:
        unavailable(f"this checkout's history lacks the first release, {FIRST_RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    packages = subprocess.check_output(["git", "archive", FIRST_RELEASE, "farm", "workers"], cwd=PROJECT)
    subprocess.run(["tar", "-x", "-C", folder], input=packages, check=True)
    return folder


@pytest.fixture
def released(site, first_release):
    """The environment in which `farm` is the first release."""
    env = {"PYTHONPATH": first_release}
    assert "protocol 1;" in site.farm("doctor", code=None, **env).stdout
    return env


def test_the_releases_share_no_work_and_say_so_but_share_drain_marks_and_results(
    site, farm, cv, gate, released
):
    old = farm.worker("a", **released)
    farm.finish(farm.submit(ONE, **released), ONE)
    assert f"a: speaks protocol 1, not {PROTOCOL}" in farm.submit(THREE).wait(3).stdout
    logged(old, "build_refused")
    site.farm("drain", "a", **released)
    old.popen.terminate()
    old.wait()

    new = farm.worker("a")
    wait_for(lambda: farm.paused("a") == "drained")
    site.farm("resume", "a")
    assert f"a: speaks protocol {PROTOCOL}, not 1" in farm.submit(THREE, **released).wait(3).stdout
    logged(new, "build_refused")
    assert len(gate.calls) == 1

    farm.worker("b", **released)
    build = farm.submit(f"{ONE},{THREE}", "--json").wait()
    assert build.json["counts"]["cached"] == 1 and "b gets no work" in build.json["warnings"][0]
    assert gate.workers == "aaaa"
    cv.check("--ops", f"{ONE},{THREE}")


@pytest.mark.parametrize("kind", ["folder", "redis"])
def test_the_releases_read_each_others_stores_and_a_copy_of_one_is_whole(site, bucket, released, kind):
    site.env["FARM_STORE"] = store = RedisServer(site).url if kind == "redis" else str(site.folder / "store")
    jobs = [shell(name, "head -c 3000000 /dev/urandom > made", outputs=["made"], cache=True) for name in "ab"]
    file = write_jobs(site.folder / "jobs/jobs.toml", *jobs)
    old = site.farm("run", file, "--only", "a", "--json", **released).json["build"]
    assert counts(site.farm("run", file, "--json")) == {"cached": 1, "built": 1}
    made = contents(output_of(file), "made")
    site.farm("cache", "copy", store, site.folder / "copy")
    site.farm("cache", "copy", store, bucket.url)
    for env in (released, {"FARM_STORE": site.folder / "copy"}, {"FARM_STORE": bucket.url}):
        shutil.rmtree(output_of(file))
        assert counts(site.farm("run", file, "--json", **env)) == {"cached": 2}
        assert contents(output_of(file), "made") == made
    assert "succeeded" in site.farm("status", old, FARM_STORE=site.folder / "copy").stdout


def test_an_archive_and_an_output_folder_of_the_first_release_go_on_working(site, released):
    demo = small_tree(site.folder / "ops")
    jobs = write_jobs(site.folder / "jobs.toml", shell("make", "date +%N > made", outputs=["made"]))
    tree = {"path": "ops", "socs": [SOC], "package": TAR}
    write_nightly(site.folder, tree, keep=30)
    green = night(site, **released)[1]
    demo.edit("relu/relu.cpp", "#error broken")
    reds = [night(site, code=1, **released)[1] for _ in range(2)]
    demo.edit("add/add.cpp", "// other bytes")
    write_nightly(site.folder, tree, keep=1, file="other.toml")
    night(site, code=1, file="other.toml")
    write_nightly(site.folder, tree, keep=2)
    summary, run = night(site, code=1)
    assert (
        summary["changes"]["since"] == reds[1].name
        and not changes(summary)
        and summary["last_green"] == green.name
    )
    assert {one["since"] for one in summary["failing"]} == {reds[0].name}
    assert [one["name"] for one in summary["changed_operators"]] == ["Add"]
    assert latest(site) == green and not reds[0].exists() and run.name > reds[1].name
    assert "#error broken" in site.farm("logs", reds[1].name).stdout
    site.farm("compare", green, run, code=1)

    site.farm("run", jobs, **released)
    before = contents(output_of(jobs), "made")
    site.farm("run", jobs)
    assert contents(output_of(jobs), "made") != before
