"""The memory that large files take on each kind of store, and a cached build from a distant bucket."""

import contextlib
import os
import shutil
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import NamedTuple

from tests.bench.keys import SLOTS, ops_cv
from tests.bench.rig import Row, timed, unpacked
from tests.bench.sccache import sccache_row
from tests.bucket import BucketServer
from tests.faults.farm_under_test import TWELVE
from tests.faults.gate import Gate
from tests.harness import FARM
from tests.large_files import enlarge_library, enlarge_objects, peaks_until_the_end

LIMIT_MB = 250
KERNELS = 2127
ROUNDS = 5


def memory_rows():
    cases = {
        "A tiling library of 500 MB": lambda entry, gate: enlarge_library(entry, 500),
        "One operator with 12 objects of 40 MB": lambda entry, gate: enlarge_objects(gate, "a", 40),
    }
    for case, enlarge in cases.items():
        peaks = [_peaks(kind, enlarge) for kind in ("folder", "redis", "bucket")]
        yield Row(
            f"{case}: peak of the submitter and of the worker, on a folder; Redis; a bucket",
            "; ".join(f"{submitter:.0f} and {worker:.0f} MB" for submitter, worker in peaks),
            f"each under {LIMIT_MB} MB",
            max(map(max, peaks)) < LIMIT_MB,
        )


def _peaks(kind, enlarge):
    with unpacked("cv-ascend950") as (site, entry), contextlib.closing(BucketServer()) as bucket:
        enlarge(entry, Gate(site, entry))
        # Behind the gate, farm cannot see which Python the stand-in needs.
        python = Path((entry.folder / "toolkit/bin/asc_opc").read_text().split()[0].removeprefix("#!"))
        site.env["FARM_SANDBOX_READ"] += f",{python.parents[1]}"
        places = {"folder": str(site.folder / "store"), "redis": site.redis().url, "bucket": bucket.url}
        site.env |= bucket.env | {"FARM_STORE": places[kind]}
        worker = site.worker("a", "--soc", entry.soc, "--slots", 12)
        return peaks_until_the_end(site.start("submit", "--tree", entry.tree, "--ops", TWELVE), worker)


class Bucket(NamedTuple):
    server: BucketServer
    site: object

    def build(self, home, *args, **env):
        """With an empty home. Gives the seconds, and the requests by the namespaces that they were for."""
        self.server.requests_for.clear()
        seconds = timed(self.site, [FARM, "submit", *args], FARM_HOME=self.site.folder / home, **env)
        return seconds, self.server.requests_for.copy()


@contextlib.contextmanager
def distant_bucket(site):
    with contextlib.closing(BucketServer()) as server:
        site.env |= server.env
        server.delay = 0.02
        yield Bucket(server, site)


def bucket_rows():
    with unpacked("math-ascend950") as (site, entry), distant_bucket(site) as bucket:
        url, local = bucket.server.url, site.folder / "first/buckets"
        bucket.build("first", "--tree", entry.tree, "-j", 4, FARM_STORE=url)
        ways = {
            "a local store": {"FARM_STORE": next(local.iterdir())},
            "a bucket 20 ms away as the store": {"FARM_STORE": url},
            "the same bucket in `cache_from`": {"FARM_CACHE_FROM": url},
            "that, with a pull request's prefix as the store": {
                "FARM_CACHE_FROM": url,
                "FARM_STORE": f"{url}-pr",
            },
        }
        runs = defaultdict(list)
        for number, (way, env) in enumerate([*ways.items()] * ROUNDS):
            output = site.folder / f"output-{number}"
            runs[way].append(bucket.build(f"home-{number}", "--tree", entry.tree, "--output", output, **env))
            assert entry.calls()["started"] == KERNELS
            entry.check("--output", output)
            os.sync()
        other = sccache_row(site, bucket.server, output)
    base = median(seconds for seconds, _ in runs["a local store"])
    for way, own in runs.items():
        measure = f"ops-math, all cached, into an empty root: from {way}"
        seconds, requests = median(one for one, _ in own), max(asked.total() for _, asked in own)
        if not requests:
            yield Row(measure, f"{seconds:.1f} s")
            continue
        result = f"{seconds / base:.2f} times as long ({seconds:.1f} s), in {requests:,} requests"
        has_target = ways[way].keys() != {"FARM_STORE", "FARM_CACHE_FROM"}
        target = "at most 2, and 550", seconds <= 2 * base and requests <= 550
        yield Row(measure, result, *target * has_target)
    yield other


def bucket_key_rows():
    with ops_cv() as (site, entry), distant_bucket(site) as bucket:
        entry.control(seconds=4)
        stores = {"local": site.folder / "store", "bucket": bucket.server.url}

        def build(kind, home):
            shutil.rmtree(entry.root, ignore_errors=True)
            entry.forget_calls()
            os.sync()
            figures = bucket.build(
                f"{kind}-{home}", "--tree", entry.tree, "-j", SLOTS, FARM_STORE=stores[kind]
            )
            entry.check()
            return figures

        (base, _), (seconds, asked) = (build(kind, "cold") for kind in stores)
        result = f"{seconds / base:.2f} ({seconds:.1f} s over {base:.1f} s), in {asked.total():,} requests"
        measure = "A cold build of ops-cv with its keys that fills that bucket, over a local store"
        yield Row(measure, result, "at most 1.05", seconds <= 1.05 * base)
        runs = defaultdict(list)
        for number in range(ROUNDS):
            entry.relink()
            for kind in stores:
                runs[kind].append(build(kind, number))
                assert not entry.keys()
        kernels = entry.calls()["started"]
    base, seconds = (median(one for one, _ in runs[kind]) for kind in stores)
    each = max(asked["key-packs"] + asked["keys"] for _, asked in runs["bucket"]) / kernels
    result = (
        f"{seconds / base:.2f} ({seconds:.1f} s over {base:.1f} s), and {each:.1f} requests a kernel for keys"
    )
    yield Row(
        "The same after a relink, with all keys cached",
        result,
        "at most 1.2, and 3",
        seconds <= 1.2 * base and each <= 3,
    )
