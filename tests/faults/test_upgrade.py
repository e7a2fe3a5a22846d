"""This code beside the earlier releases, which are taken from git."""

import shutil
import subprocess
from pathlib import Path

import pytest

from farm.board.messages import PROTOCOL
from tests.bucket import READER
from tests.cv_tree import CvTree
from tests.faults.farm_under_test import ONE, THREE, logged
from tests.harness import RedisServer, unavailable, wait_for
from tests.job_files import contents, counts, output_of, shell, write_jobs
from tests.nights import SOC, TAR, changes, latest, night, small_tree, write_nightly

# By the protocol of each.
RELEASES = {1: "e6c8c6c", 2: "2c4686d"}
PROJECT = Path(__file__).parents[2]


@pytest.fixture
def released(site, request):
    """The environment in which `farm` is an earlier release: the first, unless the test names another."""
    commit = RELEASES[protocol := getattr(request, "param", 1)]
    packages = subprocess.run(["git", "archive", commit, "farm", "workers"], cwd=PROJECT, capture_output=True)
    if packages.returncode:
        unavailable(f"this checkout's history lacks the release {commit}")
    (folder := site.folder / "release").mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=packages.stdout, check=True)
    assert f"protocol {protocol};" in site.farm("doctor", code=None, PYTHONPATH=folder).stdout
    return {"PYTHONPATH": folder}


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


@pytest.mark.parametrize(
    ("kind", "released"),
    [("folder", 1), ("redis", 1), pytest.param("folder", 2, marks=pytest.mark.slow)],
    indirect=["released"],
)
def test_the_releases_read_each_others_stores_and_a_copy_of_one_is_whole(site, bucket, released, kind):
    site.env["FARM_STORE"] = store = RedisServer(site).url if kind == "redis" else str(site.folder / "store")
    jobs = [shell(name, "head -c 3000000 /dev/urandom > made", outputs=["made"], cache=True) for name in "ab"]
    file = write_jobs(site.folder / "jobs/jobs.toml", *jobs)
    old = site.farm("run", file, "--only", "a", "--json", **released).json["build"]
    assert counts(site.farm("run", file, "--json")) == {"cached": 1, "built": 1}
    shutil.rmtree(output_of(file) / ".farm")
    made = contents(output_of(file), "made")
    site.farm("cache", "copy", store, site.folder / "copy")
    site.farm("cache", "copy", store, bucket.url)
    for env in (released, {"FARM_STORE": site.folder / "copy"}, {"FARM_STORE": bucket.url}):
        shutil.rmtree(output_of(file))
        assert counts(site.farm("run", file, "--json", **env)) == {"cached": 2}
        assert contents(output_of(file), "made") == made
    assert "succeeded" in site.farm("status", old, FARM_STORE=site.folder / "copy").stdout


@pytest.mark.parametrize("released", [2], indirect=True)
def test_a_bucket_of_an_earlier_release_gives_all_its_hits_and_then_has_them_in_packs(site, bucket, released):
    cv = CvTree(site.folder / "cv", tiling_keys=True).source(site)

    def build(home, **env):
        bucket.requests_for.clear()
        flags = [
            "--tree",
            cv.tree,
            "--ops",
            THREE,
            "--json",
            "--output",
            output := site.folder / f"{home}-output",
        ]
        summary = site.farm("submit", *flags, FARM_HOME=site.folder / home, **env).json
        cv.check("--ops", THREE, "--output", output)
        return summary

    build("old", FARM_STORE=bucket.url, **released)
    assert build("reader", FARM_CACHE_FROM=bucket.url, **READER)["counts"]["cached"] == 3
    assert build("writer", FARM_STORE=bucket.url)["counts"]["cached"] == 3
    assert (
        build("later", FARM_STORE=bucket.url)["counts"]["cached"] == 3 and not bucket.requests_for["results"]
    )
    cv.relink()
    keys = build("relinked", FARM_STORE=bucket.url)["tiling_keys"]
    assert keys["cached"] == keys["total"] > 0 and len(bucket.names("key-packs")) == 3


@pytest.mark.parametrize("released", RELEASES, indirect=True)
def test_an_archive_of_an_earlier_release_goes_on_working(site, released):
    demo = small_tree(site.folder / "ops")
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
    assert not list(site.folder.glob("archive/**/.farm-*"))


@pytest.mark.parametrize("released", RELEASES, indirect=True)
def test_a_root_and_a_job_folder_of_an_earlier_release_go_on_working(site, released):
    demo = small_tree(site.folder / "ops")
    site.farm("submit", *demo.flags, **released)
    ini = demo.tree / f"build/tbe/config/aic-{SOC}-ops-info.ini"
    ini.write_text(ini.read_text().partition("[Relu]")[0])
    assert "no longer in the tree: Relu" in site.farm("submit", *demo.flags, "--allow-stale").stdout
    assert not list(demo.root.glob("*/relu")) and not list(demo.root.glob("config/*/relu.json"))

    make = shell("make", "for n in $(seq 30); do date +%N | tee $n.bin; done", outputs=["*.bin"])
    jobs = write_jobs(site.folder / "jobs.toml", make)
    for _ in range(2):
        site.farm("run", jobs, **released)
    before, mine = contents(output_of(jobs), "*.bin"), output_of(jobs) / "make/mine"
    mine.write_text("mine")
    kept = output_of(jobs) / ".farm/before-0.3"
    assert str(kept) in site.farm("run", jobs).stderr
    assert contents(kept, "*.bin") == before and (kept / "make/mine").read_text() == "mine"
    shutil.rmtree(kept)
    assert contents(output_of(jobs), "*.bin") != before
    for folder in (demo.root, output_of(jobs)):
        assert sorted(path.name for path in folder.glob(".farm/*")) == ["lock", "manifest"]
