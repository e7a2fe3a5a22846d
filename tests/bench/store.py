"""The memory that large files take on each kind of store, and a cached build from a distant bucket."""

import contextlib

from tests.bench.rig import Row, costed, unpacked
from tests.bucket import BucketServer
from tests.faults.farm_under_test import TWELVE
from tests.faults.gate import Gate
from tests.large_files import enlarge_library, enlarge_objects, peaks_until_the_end

LIMIT_MB = 250
KERNELS = 2127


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
        places = {"folder": str(site.folder / "store"), "redis": site.redis().url, "bucket": bucket.url}
        site.env |= bucket.env | {"FARM_STORE": places[kind]}
        worker = site.worker("a", "--soc", entry.soc, "--slots", 12)
        return peaks_until_the_end(site.start("submit", "--tree", entry.tree, "--ops", TWELVE), worker)


def bucket_rows():
    with unpacked("math-ascend950") as (site, entry), contextlib.closing(BucketServer()) as bucket:
        site.env |= bucket.env
        site.farm("submit", "--tree", entry.tree, "-j", 4)
        site.farm("cache", "copy", local := str(site.folder / "home/store"), bucket.url)
        bucket.delay = 0.02
        ways = {
            "a local store": {"FARM_STORE": local},
            "a bucket 20 ms away as the store": {"FARM_STORE": bucket.url},
            "the same bucket in `cache_from`": {"FARM_STORE": "", "FARM_CACHE_FROM": bucket.url},
        }
        costs = []
        for number, (way, env) in enumerate(ways.items()):
            site.env |= env | {"FARM_HOME": str(site.folder / f"home-{number}")}
            bucket.requests.clear()
            costs.append(
                cost := costed(
                    site, "submit", "--tree", entry.tree, "--output", output := site.folder / str(number)
                )
            )
            assert entry.calls()["started"] == KERNELS
            entry.check("--output", output)
            result = f"{cost.seconds:.1f} s, with {cost.cpu:.1f} s of farm's CPU"
            if requests := bucket.requests.total():
                result += f": {cost.seconds / costs[0].seconds:.1f} times as long, in {requests:,} requests"
            yield Row(f"ops-math, all cached, into an empty root: from {way}", result)
