"""Builds a made-up tree while seeded faults strike: `python -m tests.faults.chaos --seeds 1-20`."""

import argparse
import contextlib
import random
import re
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from farm.system.removal import remove_tree
from tests.cv_tree import CvTree
from tests.faults.cluster import HOSTS, WORKERS, Cluster, Network
from tests.faults.farm_under_test import NO_HEADER
from tests.faults.gate import Gate
from tests.harness import Site, wait_for

LEASE = 3
SLOTS = 6
KERNEL_SECONDS = 2
KEY_SECONDS = 1
KERNELS = 166
FAULTS = 10
MAX_RERUNS_FOR_ONE_CAUSE = 2
PATIENCE = 480
# The only ways in which a build may fail here. The last two can meet one that starts during a fault.
CLEAR_ERRORS = {
    "no_second_host": "'cstdint' file not found|asc_opc exited 0, but",
    "evicted": "maxmemory-policy noeviction",
    "lost_leases": "lost its lease three times in a row",
    "no_redis_at_start": r"(?m)^error: Redis at \S+ is unreachable.* that it is running\. To build on",
    "no_worker_at_start": "no worker has",
}
FIGURES = ("kills", "freezes", "partitions", "redis_restarts", "reruns", *CLEAR_ERRORS, "repeated", "seconds")


class Fault(NamedTuple):
    # The number of compiles that have started.
    after: int
    host: str
    kind: str
    seconds: float
    details: tuple = ()


class Storm:
    """Each fault is a context manager, which strikes on entry and is over on exit."""

    def __init__(self, cluster, gate):
        self._gate = gate
        self.figures = Counter()
        self.history = []
        self._cluster = cluster
        self._ongoing = {}

    def rage(self, entry, faults):
        """Faults follow the build's progress, not the clock, so a slow machine does not dodge them."""
        start = time.monotonic()
        while self._ongoing or not self.is_built():
            now, started = time.monotonic() - start, len(entry.started())
            assert now < PATIENCE, "the build hangs"
            for host in [host for host, (until, _) in self._ongoing.items() if until < now]:
                self._ongoing.pop(host)[1].close()
            for fault in [fault for fault in faults if fault.after <= started]:
                if fault.host not in self._ongoing and not self._is_over():
                    faults.remove(fault)
                    self.history.append(f"{now:.1f} s: {fault}")
                    self._ongoing[fault.host] = now + fault.seconds, (ending := contextlib.ExitStack())
                    ending.enter_context(getattr(self, fault.kind)(fault.host, *fault.details))
            time.sleep(0.1)

    def _is_over(self):
        return "submitter" not in self._ongoing and not self._cluster.processes["submitter"].is_running

    def is_built(self):
        """Runs the build again after a clear error, as its user would."""
        build = self._cluster.processes["submitter"]
        if build.is_running:
            return False
        if build.popen.returncode == 0:
            return bool(build.wait())
        errors = re.findall(r"(?m)^error: .*", build.wait(None).stderr)
        said = "\n".join([build.stdout, *errors])
        causes = [cause for cause, words in CLEAR_ERRORS.items() if re.search(words, said)]
        assert causes, build.output
        assert causes[0] != "evicted" or self.figures["evictions"], build.output
        build.wait(None if causes[0] == "no_second_host" else 3)
        self.figures.update([causes[0], "reruns"])
        assert self.figures[causes[0]] <= MAX_RERUNS_FOR_ONE_CAUSE, build.output
        self._cluster.submit()
        return False

    @contextlib.contextmanager
    def kill(self, host):
        self.figures["kills"] += 1
        assert host == "submitter" or self._cluster.processes[host].is_running, f"{host} died unasked"
        self._cluster.processes[host].kill()
        yield
        if host == "submitter":
            self.figures["reruns"] += 1
            self._cluster.submit()
        else:
            self._cluster.start_worker(host, SLOTS)

    @contextlib.contextmanager
    def freeze(self, host):
        self.figures["freezes"] += 1
        self._cluster.processes[host].signal(signal.SIGSTOP)
        yield
        self._cluster.processes[host].signal(signal.SIGCONT)

    @contextlib.contextmanager
    def partition(self, host):
        self.figures["partitions"] += 1
        self._cluster.network.cut(host)
        yield
        self._cluster.network.fix(host)

    @contextlib.contextmanager
    def restart(self, host, data, manner):
        self.figures.update(["redis_restarts", f"redis_{data}"])
        if manner == "silently":
            self._cluster.network.cut(host)
        self._cluster.stop_redis(data)
        yield
        if manner == "silently":
            self._cluster.network.reboot(host)
        self._cluster.start_redis()

    @contextlib.contextmanager
    def slow_link(self, host):
        self.figures["slow_links"] += 1
        self._cluster.network.limit(host, "2mbit")
        yield
        self._cluster.network.limit(host, None)

    @contextlib.contextmanager
    def switch_over(self, _):
        self.figures["switch_overs"] += 1
        # Nothing listens there, in Redis's own network namespace.
        self._cluster.redis.replicaof("127.0.0.1", 1)
        yield
        self._cluster.redis.replicaof("NO", "ONE")

    @contextlib.contextmanager
    def evict(self, _, policy):
        self.figures["evictions"] += 1
        redis = self._cluster.redis
        before, memory = redis.info("stats")["evicted_keys"], redis.info("memory")
        redis.config_set("maxmemory-policy", policy)
        redis.config_set("maxmemory", memory["used_memory"] - memory["used_memory_dataset"] // 4)
        yield
        redis.config_set("maxmemory", 0)
        self.figures.update(evicted_keys=redis.info("stats")["evicted_keys"] - before)

    @contextlib.contextmanager
    def lose_header(self, host):
        """It lasts for the rest of the build."""
        self.figures["broken_hosts"] += 1
        self._gate.spoil(host, NO_HEADER)
        yield

    @contextlib.contextmanager
    def save(self, _):
        self._cluster.redis.save()
        yield


def choose_faults(chance):
    faults = []
    for _ in range(FAULTS):
        after, host = chance.randint(1, KERNELS), chance.choice(["redis", *HOSTS])
        kind, seconds = chance.choice(["kill", "freeze", "partition"]), chance.uniform(0.2, 1.6 * LEASE)
        if host == "redis" and (kind == "kill" or chance.random() < 0.5):
            data, manner = chance.choice(["kept", "empty", "older"]), chance.choice(["openly", "silently"])
            faults.append(Fault(after, host, "restart", seconds / 2, (data, manner)))
            if data == "older":
                faults.append(Fault(max(0, after - chance.randint(5, 40)), host, "save", 0))
        else:
            faults.append(Fault(after, host, kind, seconds))
    of_a_site = [
        (chance.choice(HOSTS), "slow_link", chance.uniform(2, 10)),
        ("redis", "switch_over", chance.uniform(0.2, 1.6 * LEASE)),
        ("redis", "evict", chance.uniform(1, 5), (f"allkeys-{chance.choice(['lru', 'lfu', 'random'])}",)),
        (chance.choice(WORKERS), "lose_header", 0),
    ]
    return sorted(faults + [Fault(chance.randint(1, KERNELS), *fault) for fault in of_a_site])


def run_seed(site, seed, *, tiling_keys=False):
    """Returns the figures, or raises if the tree is wrong, a process is left, or a failure is unclear."""
    site.env |= {"FARM_LEASE": str(LEASE)}
    entry = CvTree(site.folder / "cv", tiling_keys, KERNELS).source(site)
    gate = Gate(site, entry)
    # One kernel in sixteen, by the last digit of its name, fails once with no diagnostic.
    flaky = {"match": f"{seed % 16:x}_high_", "do": "silent", "times": 1}
    if tiling_keys:
        # Few for most kernels, to keep a run short. The rest have enough to keep all hosts busy.
        counts = [{"match": "^GridSample_", "keys": 30}, {"match": "^ResizeLinear", "keys": 12}]
        entry.control(flaky, *counts, {"match": ".", "keys": 2}, seconds=KEY_SECONDS)
    else:
        entry.control(flaky, seconds=KERNEL_SECONDS)
    with Network() as network:
        cluster = Cluster(site, entry, network)
        workers = [cluster.start_worker(name, SLOTS) for name in WORKERS]
        wait_for(lambda: all("worker_started" in worker.stderr for worker in workers))
        start, storm = time.monotonic(), Storm(cluster, gate)
        cluster.submit()
        try:
            storm.rage(entry, choose_faults(random.Random(seed)))
            storm.figures.update(seconds=round(time.monotonic() - start), repeated=entry.calls()["repeated"])
            entry.check()
            _check_workers(site, entry, cluster)
        except AssertionError as error:
            raise AssertionError("\n".join([f"seed {seed}: {error}", *storm.history])) from error
    return storm.figures


def _check_workers(site, entry, cluster):
    """They outlived every fault that was not their own death, run no compiler, and stop cleanly."""
    wait_for(lambda: not entry.calls()["still_running"])
    for worker in (cluster.processes[name] for name in WORKERS):
        wait_for(lambda worker=worker: "worker_started" in worker.stderr or not worker.is_running)
        worker.signal(signal.SIGTERM)
    for name in WORKERS:
        cluster.processes[name].wait(patience=60)
    cluster.stop_redis("empty")
    wait_for(lambda: not site.leftovers())


def _line(title, figures):
    names = dict.fromkeys([*FIGURES, *sorted(figures)])
    return f"{title}: " + " ".join(f"{name}={figures[name]}" for name in names)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", default="1-20", metavar="FIRST-LAST")
    parser.add_argument("--tiling-keys", action="store_true")
    given = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    first, _, last = given.seeds.partition("-")
    totals = Counter(passed=0, failed=0)
    for seed in range(int(first), int(last or first) + 1):
        site = Site(Path(tempfile.mkdtemp(prefix="farm-chaos-")).resolve())
        try:
            figures = run_seed(site, seed, tiling_keys=given.tiling_keys)
        except Exception:
            totals["failed"] += 1
            print(f"seed {seed} FAILED; its logs are in {site.folder}\n{traceback.format_exc()}", flush=True)
            continue
        finally:
            site.close()
        totals.update(figures, passed=1)
        print(_line(f"seed {seed}", figures), flush=True)
        remove_tree(site.folder)
    print(_line("total", totals))
    return bool(totals["failed"])


if __name__ == "__main__":
    sys.exit(main())
