"""What a build asks of its bucket and when, and what it does when the bucket fails."""

import os
import shutil
import signal
import threading

import pytest

from farm.store.local_tier import tier_folder
from tests.bucket import READER
from tests.cv_tree import CvTree
from tests.faults.farm_under_test import ONE, THREE, TWO
from tests.harness import wait_for
from tests.job_files import counts, shell, write_jobs
from tests.marks import slow_cases

# Four kernels and 13 keys. Only the second operator opens the tiling library.
OPS = f"{ONE},{THREE}"
LOOSE = ("results", "keys", "history")
DAY = 86400


@pytest.fixture
def cv(site, bucket):
    site.env["FARM_STORE"] = bucket.url
    return CvTree(site.folder / "cv", tiling_keys=True).source(site)


@pytest.fixture
def start(site, bucket, cv):
    def start(home, *flags, ops=OPS, **env):
        shutil.rmtree(cv.root, ignore_errors=True)
        bucket.requests_for.clear()
        args = ["submit", "--tree", cv.tree, "--ops", ops, "--json", *flags]
        return site.start(*args, FARM_HOME=site.folder / home, **env)

    return start


@pytest.fixture
def build(start, cv):
    def build(home, *flags, ops=OPS, **env):
        summary = start(home, *flags, ops=ops, **env).wait().json
        cv.check("--ops", ops)
        return summary

    return build


def asked(bucket, *namespaces):
    return [bucket.requests_for[namespace] for namespace in namespaces]


@pytest.mark.parametrize("filled_by", ["a build", *slow_cases("a copy")])
def test_an_operator_and_a_kernels_keys_cost_one_request_and_a_second_build_none(
    site, bucket, cv, build, filled_by
):
    build("first", FARM_STORE=bucket.url if filled_by == "a build" else "")
    if filled_by == "a copy":
        site.farm("cache", "copy", site.folder / "first/store", bucket.url)
    assert not any(map(bucket.names, LOOSE))
    for home, env in {
        "store": {},
        "reader": {"FARM_STORE": "", "FARM_CACHE_FROM": bucket.url, **READER},
    }.items():
        for expected in ([2, 1], [0, 0]):
            assert build(home, **env)["counts"]["cached"] == 4
            assert asked(bucket, "packs", "history-packs", "key-packs", "blobs", *LOOSE) == [
                *expected,
                *[0] * 5,
            ]
    for expected in (3, 0):
        cv.relink()
        summary = build("store")
        assert summary["counts"]["built"] == 3 and summary["tiling_keys"]["cached"] == 12
        assert asked(bucket, "key-packs", *LOOSE) == [expected, 0, 0, 0] and not summary["warnings"]


def test_no_compile_waits_for_an_upload_and_the_build_waits_for_all(bucket, cv, start, build):
    may_write = threading.Event()
    bucket.on_request = lambda method, name: method == "PUT" and may_write.wait()
    first = start("first", "-j", 1)
    wait_for(lambda: "Waiting for" in first.stderr and "uploads to" in first.stderr)
    cv.check("--ops", OPS)
    assert first.is_running
    may_write.set()
    assert first.wait().json["not_saved"] == [] and build("second")["counts"]["cached"] == 4


def test_on_a_farm_no_compile_waits_for_anothers_upload_and_keys_travel_in_packs(
    site, bucket, cv, start, build
):
    site.redis()
    worker, may_write = site.worker("a", "--soc", cv.soc, "--slots", 1), threading.Event()
    bucket.on_request = lambda method, name: method == "PUT" and cv.started() and may_write.wait()
    first = start("first", ops=THREE)
    wait_for(lambda: len(cv.started()) == 3)
    may_write.set()
    first.wait()
    assert len(bucket.names("key-packs")) == 3 and not bucket.names("keys")
    assert build("second", ops=THREE)["counts"]["cached"] == 3 and asked(bucket, "packs", "blobs") == [1, 0]
    site.farm("repro", first.json["build"], min(cv.started()), "repro")
    worker.popen.terminate()
    worker.wait()
    site.worker("b", "--soc", cv.soc)
    cv.relink()
    assert build("second", ops=THREE)["tiling_keys"]["cached"] == 12
    assert asked(bucket, "key-packs", "keys") == [3, 0]


@pytest.mark.parametrize("home", ["first", *slow_cases("another")])
def test_a_hit_renews_its_operators_pack_and_its_kernels_keys(bucket, build, home):
    build("first")
    renewed = []
    bucket.on_answer = lambda method, name, size: method == "PUT" and not size and renewed.append(name)
    build(home)
    assert not renewed
    bucket.ahead = 4 * DAY
    assert build(home)["counts"]["cached"] == 4
    kinds = sorted(name.split("/")[2] for name in renewed)
    assert kinds == [*["key-packs"] * 4, *["packs"] * 2] and len(set(renewed)) == 6


def test_a_build_goes_on_without_its_bucket_and_the_next_one_saves_what_it_could_not(bucket, build):
    build("first", ops=ONE)
    bucket.failure, bucket.failure_code = 507, "XMinioStorageFull"
    summary = build("first")
    assert summary["counts"]["cached"] == 1 and "The service's disks are full" in summary["warnings"][0]
    kinds = {text.partition(" of ")[0]: text for text in summary["not_saved"]}
    assert kinds.keys() == {"the results", "the tiling keys", "the inputs", "this build's journal"}
    assert kinds["the results"] == f"the results of {THREE}" and ONE not in kinds["the tiling keys"]
    bucket.failure = None
    assert build("first")["not_saved"] == [] and len(bucket.names("key-packs")) == 4
    assert build("second")["counts"]["cached"] == 4


def test_keys_that_alone_were_not_saved_are_saved_by_the_next_build(bucket, build):
    bucket.failure, bucket.fails = 403, lambda method, name: method == "PUT" and "/key-packs/" in name
    bucket.failure_code = "AccessDenied"
    assert build("first", ops=ONE)["not_saved"] == [f"the tiling keys of {ONE}"]
    bucket.failure = None
    assert build("first", ops=ONE)["not_saved"] == [] and bucket.names("key-packs")


def test_a_bucket_that_hangs_from_the_start_is_not_waited_for(bucket, start):
    bucket.delay = 3600
    build = start("first", ops=ONE, FARM_CACHE_FROM_TIMEOUT=0.5, FARM_BUCKET_GRACE=3600).wait()
    assert f"the results of {ONE}" in build.json["not_saved"] and "has not answered" in build.stderr


@pytest.mark.slow
def test_an_interrupted_build_saves_the_keys_that_a_running_kernel_has(site, bucket, cv, start):
    cv.control({"match": ".", "key": 4, "do": "hang"})
    build = start("first", "-j", 4, ops="ROIAlignGrad")
    wait_for(lambda: len(list(site.folder.glob("first/buckets/*/v1/keys/*/[!.]*"))) >= 3)
    build.signal(signal.SIGINT)
    not_saved = build.wait(130).json["not_saved"]
    assert bucket.names("key-packs") or "the tiling keys of unfinished kernels" in not_saved


@pytest.mark.slow
def test_what_a_sweep_has_removed_is_saved_again_from_a_warm_tier(site, build):
    build("first", ops=ONE)
    site.farm("cache", "gc", "--limit", 0)
    build("first", ops=ONE)
    assert build("second", ops=ONE)["counts"]["cached"] == 1


@pytest.mark.slow
def test_a_farm_builds_although_the_submitters_tier_cannot_be_written(site, bucket, cv, build):
    site.redis()
    site.worker("a", "--soc", cv.soc)
    (tier := tier_folder(site.folder / "first", bucket.url) / "v1").mkdir(parents=True)
    (tier / "blobs").touch()
    assert build("first", ops=ONE)["not_saved"] == [f"the results of {ONE}"]


@pytest.mark.slow
def test_a_writer_with_a_warm_tier_repairs_a_damaged_pack_in_time(bucket, build):
    build("first", ops=ONE)
    for name in bucket.names("packs") + bucket.names("key-packs"):
        bucket.call("put_object", Key=name, Body=b"damaged")
    bucket.ahead = 13 * DAY
    build("first", ops=ONE)
    assert build("second", ops=ONE)["counts"]["cached"] == 1
    assert bucket.call("get_object", Key=bucket.names("key-packs")[0])["Body"].read() != b"damaged"


@pytest.mark.slow
def test_a_bucket_that_was_emptied_is_filled_again_from_the_local_tier(bucket, build):
    build("first")
    for name in bucket.listing():
        bucket.call("delete_object", Key=name)
    assert build("first")["counts"]["cached"] == build("second")["counts"]["cached"] == 4


def test_a_failure_in_a_container_is_reproduced_on_a_host_that_may_only_read(site, bucket, cv, start):
    source = cv.source_of(TWO)
    source.write_text(f"{source.read_text()}#error spoiled\n")
    summary = start("container", "--keep-going", ops=f"{ONE},{TWO}").wait(1).json
    shutil.rmtree(site.folder / "container")
    assert "FAILED" in site.farm("status", "last").stdout and summary["build"] in site.farm("status").stdout
    site.env |= READER | {"FARM_HOME": str(site.folder / "elsewhere")}
    assert f"set FARM_STORE={bucket.url} for" in site.farm("status", summary["build"]).stdout
    assert "#error spoiled" in site.farm("logs", summary["build"]).stdout
    assert "removed from the store" not in site.farm("logs", summary["build"], ONE).stdout
    site.farm(*summary["failures"][0]["repro"].split()[1:4], "failed")
    assert "spoiled" in site.spawn([site.folder / "failed/run.sh"]).wait(1).output
    site.farm("repro", summary["build"], ONE, "passed")
    site.spawn([site.folder / "passed/run.sh"]).wait()


def test_cached_jobs_with_large_outputs_and_fingerprints_come_from_packs(site, bucket, cv):
    make = shell("make", "head -c 3000000 /dev/urandom > big; date > small", outputs=["*"], cache=True)
    use = shell("use", "cp big copy", outputs=["copy"], after=["make"], cache=True, fingerprint=["uname"])
    jobs = write_jobs(site.folder / "jobs/jobs.toml", make, use)
    assert counts(site.farm("run", jobs, "--json")) == {"built": 2}
    site.redis()
    site.worker("a")
    assert counts(site.farm("run", jobs, "--json", FARM_HOME=site.folder / "other")) == {"cached": 2}


@pytest.mark.slow
def test_the_tiers_of_all_buckets_share_one_limit_and_the_one_in_use_comes_first(site, bucket, build):
    home = site.folder / "host"
    old, new = (tier_folder(home, f"{bucket.url}/{name}") for name in ("old", "new"))
    build("host", FARM_STORE=f"{bucket.url}/old", ops=ONE)
    build("host", FARM_STORE=f"{bucket.url}/new", ops=ONE)
    files = sorted(new.glob("v1/*/*/*"))
    os.utime(old, (0, 0))
    limit = sum(path.stat().st_size for path in files if "history" not in path.parts)
    site.farm("cache", "gc", FARM_HOME=home, FARM_STORE=f"{bucket.url}/new", FARM_STORE_LIMIT=limit)
    assert sorted(new.glob("v1/*/*/*")) == files and not old.exists()
