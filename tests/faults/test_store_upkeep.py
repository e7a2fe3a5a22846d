"""A store that refuses, fills or is shared costs time, and not the build."""

import os

import pytest

from farm.services import Services
from farm.settings import Settings
from farm.system import s3_client
from tests.bucket import WRITER
from tests.faults.farm_under_test import ONE, THREE, TWO
from tests.harness import wait_for
from tests.large_files import MB, enlarge_library
from tests.marks import slow_cases
from workers.store_check import StoreCheck


def test_a_worker_pauses_while_its_credentials_are_refused_and_reads_them_again(site, bucket, farm, gate):
    def save(key):
        file.write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key=plugh\n")

    file = site.folder / "credentials"
    save(WRITER["AWS_ACCESS_KEY_ID"])
    site.env["FARM_STORE"] = bucket.url
    gate.hold("a")
    farm.worker("a", AWS_SHARED_CREDENTIALS_FILE=file, AWS_ACCESS_KEY_ID="")
    # The submitter's key is good before and after.
    build = farm.submit(ONE, AWS_ACCESS_KEY_ID=f"{bucket.writer_key}-RENEWED")
    gate.call(1)
    bucket.writer_key += "-RENEWED"
    gate.release()
    wait_for(lambda: "cannot use its store" in farm.paused("a") and "AccessDenied" in farm.paused("a"))
    save(bucket.writer_key)
    farm.finish(build, ONE)
    assert farm.paused("a") == ""


def test_an_outage_pauses_a_worker_only_once_builds_have_stopped_waiting_for_it(site, bucket, monkeypatch):
    monkeypatch.setattr(s3_client, "ATTEMPTS", 1)
    check = StoreCheck(Settings(store=bucket.url, redis_url="redis://127.0.0.1:1", home=site.folder / "home"))
    bucket.failure = 503
    assert not check.fails(has_waited=False) and check.fails() and check.fails(has_waited=False)
    bucket.failure = None
    assert not check.fails()


@pytest.mark.parametrize(
    "namespace", ["results", "marks", *slow_cases("history", "builds", "journals", "evictions")]
)
def test_a_store_that_still_carries_files_fails_no_build(site, cv, namespace):
    (folder := site.folder / "home/store/v1").mkdir(parents=True)
    (folder / namespace).touch()
    build = site.farm("submit", "--tree", cv.tree, "--ops", ONE)
    cv.check("--ops", ONE)
    assert "warning: " in build.stderr and "Not a directory" in build.stderr


def test_room_is_made_in_redis_before_it_is_needed(site, farm, cv):
    """Sized as setup.sh does. The running build's pin is all that keeps a library from being swept."""
    farm.redis.client.config_set("maxmemory", 80 * MB)
    site.env |= {"FARM_STORE_LIMIT": str(40 * MB), "FARM_REDIS_GRACE": "1"}
    enlarge_library(cv, 18)
    farm.worker("a", slots=2)
    # As after a sweep that was slow.
    Services(Settings(redis_url=farm.redis.url)).records.save("marks", {"next-sweep": b"1e12"})
    for number in range(7):
        cv.relink(number)
        assert "is full" not in farm.submit(THREE).wait().output


def test_a_shared_store_keeps_its_own_limit(site, cv, monkeypatch):
    def limit(**env):
        return site.farm("cache", "stats", "--json", **env).json["limit"]

    def build(op, **env):
        return site.farm("submit", "--tree", cv.tree, "--ops", op, **env).stderr

    site.env["FARM_STORE"] = str(shared := site.folder / "shared")
    (large := shared / "v1/blobs/aa" / ("a" * 64)).parent.mkdir(parents=True)
    large.touch()
    os.truncate(large, 30 << 30)
    os.utime(large, (0, 0))
    assert "has no size limit" in build(ONE) and limit() is None
    assert "warning" not in build(TWO, FARM_STORE_LIMIT="50GiB") and limit() == 50 << 30
    assert "keeps its own limit of 50.0 GiB" in build(THREE, FARM_STORE_LIMIT="1GiB")
    site.farm("cache", "gc")
    assert large.exists()
    site.farm("cache", "limit", "10GiB")
    site.farm("cache", "gc", FARM_STORE_LIMIT="50GiB")
    assert not large.exists()
