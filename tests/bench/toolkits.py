"""What isolation costs a tiling key, and how well one worker serves several toolkits."""

import shutil
import time
from statistics import median

import psutil

from tests.bench.rig import Row, fresh_site, unpacked
from tests.cv_tree import CvTree
from tests.harness import wait_for
from tests.job_files import program
from tests.unit.cann_trees import write

KEYS = 2000
ROUNDS = 5
SLOTS = 8


def isolation_rows():
    """It counts the whole machine, since Linux removes namespaces in threads of its own."""
    with fresh_site() as site:
        cv = CvTree(site.folder / "cv", tiling_keys=True).source(site)
        # Beside a Python program, the difference would be lost in the noise.
        program(
            cv.home / "bin", "bisheng", 'while [ $# != 0 ]; do [ "$1" != -o ] || echo > "$2"; shift; done'
        )

        def cpu(keys, isolation):
            cv.control({"match": ".", "keys": keys})
            before = _busy_seconds()
            site.farm("submit", "--tree", cv.tree, "--ops", "Iou3D", "--no-cache", FARM_ISOLATION=isolation)
            return _busy_seconds() - before

        def per_key(isolation):
            return 1000 * (cpu(KEYS + 1, isolation) - cpu(1, isolation)) / KEYS

        rounds = [(per_key("required"), per_key("off")) for _ in range(ROUNDS)]
    added, plain = median(one - other for one, other in rounds), median(other for _, other in rounds)
    result = f"{added:.1f} ms, to {plain:.1f} ms"
    yield Row("The whole machine's CPU that isolation adds to a key", result, "at most 3 ms", added <= 3)


def _busy_seconds():
    times = psutil.cpu_times()
    return times.user + times.nice + times.system + times.irq + times.softirq


def toolkit_rows():
    with unpacked("cv-ascend950") as (site, entry):

        def install(version):
            home = shutil.copytree(entry.folder / "toolkit", entry.folder / f"cann-{version}")
            write(home / "compiler/version.info", f"Version={version}\n")
            write(home / "set_env.sh", f"export ASCEND_HOME_PATH={home} PATH={home}/bin:$PATH\n")

        versions = ["8.5.0", "9.0.0", "9.2.0"]
        for version in versions:
            install(version)
        site.redis()
        pattern = f"{entry.folder}/cann-*/set_env.sh"
        worker = site.worker("a", "--soc", entry.soc, "--slots", SLOTS, "--toolkits", pattern)
        entry.control(seconds=2)
        began = time.monotonic()
        submit = ["submit", "--tree", entry.tree, "--toolkit"]
        builds = [site.start(*submit, one, "--output", site.folder / one) for one in versions]
        wait_for(entry.started)
        install("9.3.0")
        installed = time.monotonic()
        wait_for(lambda: "id=9.3.0" in worker.stderr)
        served_after = time.monotonic() - installed
        assert all(build.is_running for build in builds)
        for build in builds:
            build.wait()
        seconds, bound = time.monotonic() - began, entry.calls("--slots", SLOTS)["bound_s"]
        for version in versions:
            entry.check("--output", site.folder / version)
    result = f"{seconds / bound:.2f} ({seconds:.1f} s over {bound:.1f} s)"
    measure = f"ops-cv with three toolkits at once on one worker of {SLOTS} slots, wall over bound"
    yield Row(measure, result, "at most 1.10", seconds <= 1.1 * bound)
    measure = "A fourth toolkit, installed meanwhile: the time until it is served"
    yield Row(measure, f"{served_after:.0f} s", "at most 60 s", served_after <= 60)
