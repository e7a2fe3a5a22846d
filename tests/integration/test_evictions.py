"""What is evicted or replaced does not come back, from any store."""

import os
import random
import re
import shutil
from collections import Counter, defaultdict

import pytest

from farm.logs.reader import LogReader
from farm.settings import Settings
from farm.status import FarmStatus
from tests.cv_tree import CvTree
from tests.faults.farm_under_test import ONE, THREE, TWO
from tests.faults.gate import Gate
from tests.harness import wait_for
from tests.job_files import contents, output_of, shell, write_jobs
from tests.marks import slow_cases


@pytest.fixture
def cv(site):
    return CvTree(site.folder / "cv", tiling_keys=True).source(site)


@pytest.fixture
def build(site, cv):
    def build(*flags, ops=TWO, code=0, **env):
        summary = site.farm(
            "submit", "--tree", cv.tree, "--ops", ops, "--json", *flags, code=code, **env
        ).json
        return summary["counts"]["cached"], (summary["tiling_keys"] or {"cached": 0})["cached"]

    return build


@pytest.mark.parametrize("what", ["operator", *slow_cases("worker", "all")])
def test_what_is_evicted_does_not_come_from_cache_from(site, cv, build, what):
    build(FARM_STORE=(trusted := site.folder / "trusted"))
    site.env["FARM_CACHE_FROM"] = str(trusted)
    assert build() == (2, 0)
    words = {"operator": [TWO, "--tree", cv.tree], "worker": ["--worker", "local"], "all": ["--all"]}
    site.farm("cache", "evict", *words[what])
    assert build() == (0, 0) and build() == (2, 0)


def test_what_a_killed_build_has_pinned_is_evicted_too(site, cv, build):
    gate = Gate(site, cv)
    build()
    gate.hold("local")
    killed = site.start("submit", "--tree", cv.tree, "--ops", f"{TWO},{ONE}")
    gate.call(3)
    wait_for(lambda: list(site.folder.glob("home/store/v1/marks/*/*.needs-0")))
    killed.kill()
    gate.release()
    assert "stays" in site.farm("cache", "evict", "--all").stdout
    assert build() == (0, 0)


def test_a_no_cache_build_that_fails_leaves_no_old_result_even_of_kernels_that_did_not_run(cv, build):
    build(ops=THREE)
    cv.control({"match": ".", "do": "fail"})
    build("--no-cache", "-j", 1, ops=THREE, code=1)
    cv.control()
    assert build(ops=THREE) == (0, 0)


def test_a_result_that_was_linked_from_evicted_keys_is_void_too(site, cv, build):
    build(ops=THREE, FARM_STORE=(unaware := site.folder / "unaware"))
    site.farm("cache", "evict", THREE, "--tree", cv.tree)
    cv.relink()
    assert build(ops=THREE, FARM_STORE=unaware) == (0, 12)
    assert build(ops=THREE, FARM_CACHE_FROM=unaware) == (0, 0)


def test_no_cache_replaces_a_result_from_a_clock_that_was_ahead(site):
    def made(*flags, **env):
        site.farm("run", jobs, *flags, **env)
        return contents(output_of(jobs), "made")

    (site.folder / "sitecustomize.py").write_text(
        "import time\nnow = time.time\ntime.time = lambda: now() + 300"
    )
    jobs = write_jobs(
        site.folder / "jobs/jobs.toml", shell("make", "date +%N > made", outputs=["made"], cache=True)
    )
    assert made(PYTHONPATH=site.folder) != made("--no-cache") == made()


@pytest.mark.slow
def test_a_copy_does_not_void_another_store_by_accident(site, build):
    build(FARM_STORE=(team := site.folder / "team"))
    site.farm("cache", "evict", "--all")
    build(ops=ONE)
    assert "--evict-older" in site.farm("cache", "copy", site.folder / "home/store", team, code=2).stderr
    assert build(FARM_STORE=team) == (2, 0)
    site.farm("cache", "copy", site.folder / "home/store", team, "--evict-older")
    assert build(FARM_STORE=team) == (0, 0)


class Tiers:
    """Two hosts with a bucket as their store, a mirror of it, and a host that only reads those two.

    Each compile prints the number of its step. Beside the stores, this keeps what each has heard of.
    """

    def __init__(self, site, bucket, cv, seed):
        self.site, self.bucket, self.cv, self.random = site, bucket, cv, random.Random(seed)
        self.mirror, self.step, self.seen = str(site.folder / "mirror"), 0, Counter()
        self.env = {host: {"FARM_STORE": bucket.url} for host in "ab"}
        self.env["reader"] = {"FARM_CACHE_FROM": f"{self.mirror},{bucket.url}"}
        self.env["offline"] = {"FARM_STORE": self.mirror}
        # By store: (step, an operator or None for all).
        self.heard = defaultdict(set)
        self.keys_compiled_at = {}
        site.env |= {"FARM_BUCKET_GRACE": "0.1"}

    def run(self, host, *args, code=0):
        env = self.env[host] | {"FARM_HOME": self.site.folder / host}
        return self.site.farm(*args, code=code, **env)

    def own(self, host):
        return "mirror" if host == "offline" else host

    def hear(self, host):
        is_up = not self.bucket.failure
        self.heard[self.own(host)] |= self.heard["bucket"] if is_up and host != "offline" else set()
        self.heard[self.own(host)] |= self.heard["mirror"] if host == "reader" else set()

    def tell(self, host):
        if host in "ab" and not self.bucket.failure:
            self.heard["bucket"] |= self.heard[host]

    def build(self, host=None, *flags):
        host, ops = host or self.random.choice(list(self.env)), self.random.sample([ONE, TWO, THREE], 2)
        shutil.rmtree(self.cv.root, ignore_errors=True)
        self.cv.control({"match": ".", "say": f"step {self.step}"})
        summary = self.run(
            host, "submit", "--tree", self.cv.tree, "--ops", ",".join(ops), "--json", *flags
        ).json
        self.cv.check("--ops", ",".join(ops))
        self.hear(host)
        self.heard[self.own(host)] |= {(self.step, op) for op in ops if flags}
        self.tell(host)
        status = FarmStatus(Settings(home=self.site.folder / host, store=self.env[host].get("FARM_STORE")))
        for step in (journal := status.journal(status.journals.find(summary["build"]))).work:
            made_at = int(re.search(r"step (\d+)", LogReader(status).whole(journal.build, step))[1])
            evicted_at = max(
                (at for at, op in self.heard[self.own(host)] if op in (None, step.target)), default=0
            )
            assert made_at >= evicted_at, step.name
            if step.state == "built" and step.tiling_keys.cached:
                assert self.keys_compiled_at[step.name] >= evicted_at, step.name
            if step.state == "built" and step.tiling_keys.built:
                self.keys_compiled_at[step.name] = self.step
            self.seen[step.state, bool(step.cache_from)] += 1

    def replace(self):
        self.build(self.random.choice(list(self.env)), "--no-cache")

    def evict(self):
        host, op = self.random.choice(list(self.env)), self.random.choice([ONE, TWO, THREE])
        choices = [(op, [op, "--tree", self.cv.tree])] * 4 + [
            (None, ["--worker", "local"]),
            (None, ["--all"]),
        ]
        subject, words = self.random.choice(choices)
        self.run(host, "cache", "evict", *words)
        self.hear(host)
        self.heard[self.own(host)].add((self.step, subject))
        self.tell(host)

    def copy(self):
        places = [("bucket", self.bucket.url), ("mirror", self.mirror)]
        (source, source_place), (target, target_place) = self.random.choice([places, places, places[::-1]])
        self.site.farm("cache", "copy", source_place, target_place, "--evict-older")
        self.heard[target] |= self.heard[source]

    def sweep(self):
        self.run(self.random.choice(list(self.env)), "cache", "gc", "--limit", self.random.randrange(60_000))

    def damage(self):
        names = (
            self.bucket.names("packs") + self.bucket.names("key-packs") + self.bucket.names("history-packs")
        )
        for name in self.random.sample(names, len(names) // 3):
            data = bytearray(self.bucket.call("get_object", Key=name)["Body"].read() or b"x")
            data[place := self.random.randrange(len(data))] ^= 1
            self.bucket.call("put_object", Key=name, Body=bytes(self.random.choice([data, data[:place]])))

    def outage(self):
        self.bucket.failure, self.bucket.failure_code = self.random.choice(
            [(503, "SlowDown"), (403, "NotSignedUp")]
        )
        self.build(None, *self.random.choice([[], ["--no-cache"]]))
        self.bucket.failure = None

    def relink(self):
        self.cv.relink(self.step)


@pytest.mark.parametrize("seed", [int(seed) for seed in os.environ.get("TIER_SEEDS", "1").split()])
def test_no_mix_of_builds_evictions_copies_sweeps_damage_and_outages_gives_an_evicted_result(
    site, bucket, cv, seed
):
    tiers = Tiers(site, bucket, cv, seed)
    tiers.build("a")
    site.farm("cache", "copy", bucket.url, tiers.mirror)
    steps = [tiers.build] * 10 + [tiers.evict] * 4 + [tiers.copy] * 3
    steps += [tiers.replace, tiers.sweep, tiers.damage, tiers.outage, tiers.relink]
    for step in [*tiers.random.sample(steps, len(steps)), tiers.build, tiers.build]:
        tiers.step += 1
        step()
    assert tiers.seen["built", False] and tiers.seen["cached", False] + tiers.seen["cached", True]


@pytest.mark.parametrize("mirror_kind", ["folder", *slow_cases("bucket")])
def test_a_mirror_that_is_refreshed_drops_what_was_evicted_and_takes_what_replaced_it(
    site, bucket, cv, build, mirror_kind
):
    def refreshed():
        site.farm("cache", "copy", site.folder / "home/store", mirror)
        shutil.rmtree(reader := site.folder / "reader", ignore_errors=True)
        return site.farm(
            "explain", TWO, "--tree", cv.tree, "--json", FARM_CACHE_FROM=mirror, FARM_HOME=reader
        ).json["kernels"]

    mirror = bucket.url if mirror_kind == "bucket" else str(site.folder / "mirror")
    build()
    assert [kernel["cached"] for kernel in refreshed()] == [True, True]
    site.farm("cache", "evict", TWO, "--tree", cv.tree)
    assert [kernel["cached"] for kernel in refreshed()] == [False, False]
    build()
    assert [kernel["cached"] for kernel in refreshed()] == [True, True]
