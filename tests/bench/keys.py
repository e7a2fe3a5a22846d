"""What spreading and caching tiling keys gains over upstream's way, and what a key costs the farm."""

import contextlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import NamedTuple

from tests.bench.rig import Row, costed, own_cpu, timed, unpacked
from tests.faults.cluster import covering
from tests.faults.farm_under_test import logged
from tests.harness import FARM, wait_for
from tests.unit.cann_trees import write

SLOTS = 64
WORKERS = 4
# Operators of ops-cv, for the number of their kernels or for a struct that comes from the library.
ONE_KERNEL, TWO_KERNELS, WITH_STRUCT = "ROIAlignGrad", "GridSampler2D", "ResizeLinear"
MANY_KEYS = 200
# As in a real toolkit. A worker has to notice a change in any of them.
TOOLKIT_FILES, FILES_PER_FOLDER = 15_000, 15


@contextlib.contextmanager
def ops_cv(*flags):
    with unpacked("cv-ascend950", "--tiling-keys", *flags) as (site, entry):
        for number in range(TOOLKIT_FILES):
            write(entry.folder / f"toolkit/include/{number // FILES_PER_FOLDER}/{number}.h", f"// {number}\n")
        os.sync()
        yield site, entry


class Timing(NamedTuple):
    seconds: float
    bound: float
    keys: int

    def __str__(self):
        return f"{self.seconds / self.bound:.2f} ({self.seconds:.1f} s over {self.bound:.1f} s)"


class Builds:
    """Builds of ops-cv, by upstream's commands or by farm, each into an empty output root."""

    def __init__(self, site, entry, slots):
        self._site, self._entry, self._slots = site, entry, slots
        self._commands = (entry.root / "opc_cmd/opc_cmd.sh").read_text().splitlines()

    def upstream(self, op_script="", jobs=None, ccache=False):
        """As upstream's cmake runs them: the kernels and their keys share one jobserver."""
        commands = [line for line in self._commands if line.strip() and f"{op_script}.py " in line]
        rules = {f"kernel{number}": command for number, command in enumerate(commands)}
        makefile = self._site.folder / "upstream.mk"
        makefile.write_text(
            f"all: {' '.join(rules)}\n" + "".join(f"{name}:\n\t+{line}\n" for name, line in rules.items())
        )
        env = {"TILINGKEY_PAR_COMPILE": 1, "BIN_FILENAME_HASHED": 1}
        env["ASCEND_CUSTOM_OPP_PATH"] = self._entry.tree / "build"
        if ccache:
            env["ASCENDC_CCACHE_EXECUTABLE"] = shutil.which("ccache")
            env["CCACHE_DIR"] = self._site.folder / "ccache"
        return self._timed(["make", "-f", makefile, "-j", jobs or self._slots], **env)

    def submit(self, *part):
        timing = self._timed([FARM, "submit", "--tree", self._entry.tree, "-j", self._slots, *part])
        self._entry.check(*part)
        return timing

    def start_workers(self):
        self._site.redis()
        for number in range(WORKERS):
            _start_blind_worker(self._site, self._entry, f"w{number}", self._slots // WORKERS)

    def _timed(self, args, **env):
        shutil.rmtree(self._entry.root)
        self._entry.forget_calls()
        seconds = timed(self._site, args, **env)
        calls = self._entry.calls("--slots", self._slots)
        assert calls["peak"] <= self._slots, calls
        return Timing(seconds, calls["bound_s"], len(self._entry.keys()))


def whole_tree_rows():
    with ops_cv("--with-commands") as (site, entry):
        builds = Builds(site, entry, SLOTS)
        entry.control(seconds=4)
        plain, with_ccache, embedded = builds.upstream(), builds.upstream(ccache=True), builds.submit()
        yield Row("ops-cv with its keys, wall over bound: upstream's compiles alone", str(plain))
        yield Row("The same with an empty ccache", str(with_ccache))
        ratio = embedded.seconds / min(plain.seconds, with_ccache.seconds)
        result = f"{ratio:.2f} ({embedded.seconds:.1f} s)"
        yield Row(
            "Whole `submit`, no history, over the faster of those", result, "at most 1.05", ratio <= 1.05
        )

        entry.relink()
        theirs, ours = builds.upstream(ccache=True), builds.submit()
        result = f"{ours.keys} in {ours.seconds:.1f} s; {theirs.keys} in {theirs.seconds:.1f} s"
        yield Row("Keys compiled after the library is relinked: farm; ccache", result, "0", not ours.keys)
        entry.relink(f"struct {WITH_STRUCT} has a new field")
        theirs, ours = builds.upstream(ccache=True), builds.submit()
        operators = {event["kernel"].partition("_")[0] for event in entry.key_events()}
        result = f"{ours.keys} in {ours.seconds:.1f} s; {theirs.keys} in {theirs.seconds:.1f} s"
        measure = "The same after one operator's struct has changed"
        yield Row(measure, result, "only that operator's", operators == {WITH_STRUCT})

        builds.start_workers()
        remote = builds.submit()
    slower = remote.seconds / embedded.seconds - 1
    measure, result = "The first `submit` on four workers that cannot see the tree", f"{remote.seconds:.1f} s"
    yield Row(measure, f"{slower:+.1%} ({result})", "within 5% of embedded", slower <= 0.05)


def heavy_kernel_rows():
    with ops_cv("--with-commands") as (site, entry):
        builds = Builds(site, entry, 8 * WORKERS)
        entry.control({"match": ".", "keys": MANY_KEYS}, seconds=3)
        one_host = builds.upstream("/grid_sampler2_d_apt", jobs=8)
        builds.start_workers()
        spread = builds.submit("--ops", TWO_KERNELS)
    assert one_host.keys == 2 * MANY_KEYS
    measure = f"Two kernels of {MANY_KEYS} keys on four workers of 8 slots, wall over bound"
    yield Row(measure, str(spread), "at most 1.25", spread.seconds <= 1.25 * spread.bound)
    times = one_host.seconds / spread.seconds
    measure, result = "Upstream on one of those hosts, over that", f"{times:.1f} ({one_host.seconds:.1f} s)"
    yield Row(measure, result, "at least 3", times >= 3)


def short_key_rows():
    """Beside such keys, checking the toolkit costs most. Four kernels fill four slots in any mode."""
    with ops_cv() as (site, entry):
        entry.control({"match": ".", "keys": 60}, seconds=0.1)
        plan = site.farm("plan", "--tree", entry.tree, "--json").json["operators"]
        kernels = ",".join(next(op["kernels"] for op in plan if len(op["kernels"]) >= 4)[:4])

        def seconds(mode):
            site.farm("cache", "evict", "--all")
            command = [FARM, "submit", "--tree", entry.tree, "--kernels", kernels, "-j", 4]
            return timed(site, command, FARM_TILING_KEYS=mode)

        rounds = [{mode: seconds(mode) for mode in ("serial", "host", "farm")} for _ in range(3)]
    times = {mode: median(one[mode] for one in rounds) for mode in rounds[0]}
    for mode in ("serial", "host"):
        ratio, measure = times["farm"] / times[mode], f'Keys of 0.1 s: `farm` over `tiling_keys = "{mode}"`'
        yield Row(
            measure,
            f"{ratio:.2f} ({times['farm']:.1f} s over {times[mode]:.1f} s)",
            "at most 1.05",
            ratio <= 1.05,
        )


def cpu_rows():
    """Each figure is what 199 more keys add to a build of one kernel."""
    with ops_cv() as (site, entry), ThreadPoolExecutor() as pool:
        redis = site.redis()
        servers = [redis.process, site.worker("own", "--soc", entry.soc, "--slots", 8)]

        def cost(keys, cached=False, helper=None):
            entry.control({"match": ".", "keys": keys}, seconds=0.5)
            entry.forget_calls()
            for stored in redis.client.keys("farm:store:v1:*"):
                if b":results" in stored or (b":keys" in stored and not cached):
                    redis.client.delete(stored)
            before = own_cpu(servers)
            build = pool.submit(costed, site, "submit", "--tree", entry.tree, "--ops", ONE_KERNEL)
            if helper:
                # Only now, or the helper could take the kernel itself.
                wait_for(entry.started)
                site.farm("resume", helper)
            cpu = build.result().cpu + own_cpu(servers) - before
            assert len(entry.started()) == 1 and len(entry.keys()) >= (0 if cached else keys)
            assert not (cached and entry.keys())
            if helper:
                site.farm("drain", helper)
            return cpu

        def per_key(**how):
            many, one = (median(cost(keys, **how) for _ in range(3)) for keys in (MANY_KEYS, 1))
            return 1000 * (many - one) / (MANY_KEYS - 1)

        local = per_key()
        cost(MANY_KEYS)
        cached = per_key(cached=True)
        site.farm("drain", "own")
        servers[1:] = [
            site.worker("small", "--soc", entry.soc, "--slots", 1),
            site.worker("helper", "--soc", entry.soc, "--slots", 7),
        ]
        site.farm("drain", "helper")
        # An eighth of these keys stays with the kernel.
        remote = (8 * per_key(helper="helper") - local) / 7
    yield Row(
        "The farm's own CPU for a key on its kernel's host", f"{local:.1f} ms", "at most 10 ms", local <= 10
    )
    yield Row("The same on another host", f"{remote:.1f} ms", "at most 20 ms", remote <= 20)
    yield Row("The same for a cached key", f"{cached:.1f} ms", "at most 2 ms", cached <= 2)


def scale_rows():
    with ops_cv() as (site, entry):
        submit = ["submit", "--tree", entry.tree, "-j", 4]
        small = costed(site, *submit).seconds / len(entry.keys())
        site.farm("cache", "evict", "--all")
        entry.forget_calls()
        # A deterministic pair compiles its keys twice, so this gives just over 100,000.
        entry.control({"match": ".", "keys": 570})
        large, keys = costed(site, *submit), len(entry.keys())
        entry.check()
    assert keys >= 100_000
    ratio, megabytes = large.seconds / keys / small, large.coordinator_memory / 1e6
    result = f"{ratio:.2f} ({large.seconds:.0f} s for {keys:,})"
    yield Row("100,000 keys: time per key, over ops-cv's", result, "at most 1.3", ratio <= 1.3)
    yield Row(
        "The same: the coordinator's peak memory", f"{megabytes:.0f} MB", "under 400 MB", megabytes < 400
    )


def _start_blind_worker(site, entry, name, slots):
    command = [FARM, "worker", "--name", name, "--soc", entry.soc, "--slots", slots]
    without_tree = ["unshare", "--map-root-user", "--mount", *covering([entry.tree])]
    logged(site.spawn([*without_tree, *command], FARM_HOME=site.folder / name), "worker_started")
