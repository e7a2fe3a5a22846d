import os
import threading

import pytest

from farm.action import digest_of
from farm.services import Services
from farm.settings import Settings
from farm.store.directory import DirectoryBackend
from farm.store.store import Store
from tests.faults.farm_under_test import ONE, THREE, TWELVE
from tests.harness import wait_for
from tests.job_files import shell, write_jobs
from tests.large_files import MB, enlarge_library, enlarge_objects, peaks_until_the_end
from tests.marks import slow_cases
from workers.execute.input_cache import InputCache

# Python starts each process with this. Like an NFS client, it then remembers "not found" for 30 s.
FORGETFUL_STORE = """
import time
import farm.store.directory as directory

absent, real = {}, directory._if_present

def if_present(use, path):
    if time.monotonic() < absent.get(path, 0):
        return None
    if (found := real(use, path)) is None and "/blobs/" in path:
        absent[path] = time.monotonic() + 30
    return found

directory._if_present = if_present
"""


@pytest.mark.parametrize("place", ["redis", *slow_cases("folder", "bucket")], indirect=True)
def test_no_process_holds_a_large_library_or_an_operators_objects(site, farm, cv, gate, place):
    """`make bench` has larger ones. With these, a process that held them would still be over the limit."""
    site.env["FARM_STORE"] = place
    enlarge_library(cv, 100)
    enlarge_objects(gate, "a", 8)
    worker = farm.worker("a", slots=2)
    assert max(peaks_until_the_end(farm.submit(TWELVE), worker)) < (190 if "s3:" in place else 140)
    assert sum(path.stat().st_size > 8 * MB for path in cv.root.rglob("*.o")) >= 12


def test_a_large_input_that_is_on_its_way_delays_no_other_slot(site):
    arrived, may_go_on = threading.Event(), threading.Event()

    class SlowBackend(DirectoryBackend):
        def read_rest(self, namespace, key):
            arrived.set()
            may_go_on.wait()
            return super().read_rest(namespace, key)

    store = Store(SlowBackend(site.folder / "store"))
    large, *small = store.put(os.urandom(3 * MB), *(b"%d" % number for number in range(20)))
    cache = InputCache(store, site.folder / "inputs", 1 << 30)
    paths = [{str(site.folder / f"{slot}-{one}"): one for one in [large, *small]} for slot in "ab"]
    slots = [threading.Thread(target=cache.copy, args=[own], daemon=True) for own in paths]
    for slot in slots:
        slot.start()
    arrived.wait()
    cache.copy({str(site.folder / digest): digest for digest in small})
    may_go_on.set()
    for slot in slots:
        slot.join()
    assert all(
        digest_of((site.folder / path).read_bytes()) == one for own in paths for path, one in own.items()
    )


def test_what_a_killed_submitter_had_uploaded_is_shown_and_expires(site, farm):
    file = write_jobs(site.folder / "jobs/jobs.toml", shell("read", "true", inputs=["large"]))
    (file.parent / "large").write_bytes(os.urandom(60 * MB))
    # Redis fills before the upload can end.
    farm.redis.client.config_set("maxmemory", 30 * MB)
    run = site.start("run", file, "--wait")
    wait_for(lambda: "is full" in run.stderr)
    run.kill()
    stats = site.farm("cache", "stats", "--json").json
    assert stats["bytes"] > stats["unfinished_bytes"] > 10 * MB
    assert [0 < farm.redis.client.ttl(key) <= 60 for key in farm.keys("store:*.tmp")] == [True]


def test_sweeps_beside_a_long_build_keep_only_what_it_needs(site, farm, cv, gate):
    site.env["FARM_STORE_LIMIT"] = "25MB"
    enlarge_library(cv, 10)
    gate.hold("a")
    farm.worker("a")
    long = farm.submit(ONE, "--output", site.folder / "long")
    gate.call(1)
    farm.worker("b", slots=2)
    store = Services(Settings(redis_url=farm.redis.url)).store

    def libraries():
        return {entry.key for entry in store.backend.entries("blobs") if entry.size > 10 * MB}

    (its_own,) = libraries()
    for number in range(7):
        cv.relink(number)
        farm.submit(THREE).wait()
    farm.let_beat("a", 3)
    site.farm("cache", "gc")
    assert its_own in libraries() and len(libraries()) <= 2
    gate.release()
    assert "again" not in long.wait().stderr


@pytest.mark.slow
def test_a_build_succeeds_on_a_folder_that_goes_on_saying_not_found(site, farm, cv, gate):
    site.env["FARM_STORE"] = str(folder := site.folder / "shared")
    farm.worker("a")
    farm.finish(farm.submit(ONE), ONE)
    # The next build asks for the object, so its host remembers that it is absent.
    for path in list(cv.root.rglob("*.o")):
        digest = digest_of(path.read_bytes())
        (folder / "v1/blobs" / digest[:2] / digest).unlink()
        path.unlink()
    (site.folder / "sitecustomize.py").write_text(FORGETFUL_STORE)
    farm.finish(farm.submit(ONE, PYTHONPATH=site.folder), ONE)
    assert gate.workers == "aa"
