"""This code beside the first release, which is installed from git."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.faults.farm_under_test import ONE, THREE, logged
from tests.harness import unavailable, wait_for
from tests.unit.cann_trees import write

FIRST_RELEASE = "e6c8c6c"
PROJECT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def first_release(tmp_path_factory):
    found = subprocess.run(["git", "rev-parse", "--verify", FIRST_RELEASE], cwd=PROJECT, capture_output=True)
    if found.returncode:
        unavailable(f"this checkout's history lacks the first release, {FIRST_RELEASE}")
    folder, url = (
        tmp_path_factory.mktemp("release"),
        f"git+{PROJECT.as_uri()}@{found.stdout.decode().strip()}",
    )
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder, url], check=True
    )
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
    assert "a: speaks protocol 1, not 2" in farm.submit(THREE).wait(3).stdout
    logged(old, "build_refused")
    site.farm("drain", "a", **released)
    old.popen.terminate()
    old.wait()

    new = farm.worker("a")
    wait_for(lambda: farm.paused("a") == "drained")
    site.farm("resume", "a")
    assert "a: speaks protocol 2, not 1" in farm.submit(THREE, **released).wait(3).stdout
    logged(new, "build_refused")
    assert len(gate.calls) == 1

    farm.worker("b", **released)
    build = farm.submit(f"{ONE},{THREE}", "--json").wait()
    assert build.json["counts"]["cached"] == 1 and "b gets no work" in build.json["warnings"][0]
    assert gate.workers == "aaaa"
    cv.check("--ops", f"{ONE},{THREE}")


def test_a_released_toolkit_id_still_selects_its_toolkit(site, farm, cv, released):
    write(cv.folder / "toolkit/include/kernel_operator.h", "")
    former = farm.submit(ONE, "--json", **released, FARM_REDIS_URL="").wait().json["toolkit"]
    farm.worker("a")
    for env in ({}, {"PATH": "/usr/bin:/bin"}):
        chosen = farm.submit(ONE, "--json", FARM_TOOLKIT=former, **env).wait().json["toolkit"]
        assert chosen != former and chosen.startswith("9.1.0-")
