"""Workers that an autoscaler starts, and that are stopped as Kubernetes stops them."""

import os
import platform
import signal
from collections import Counter

import pytest

from tests.browser import Web
from tests.faults.tiling_keys.key_farm import LINEAR, PLAIN, keys
from tests.harness import kill_all, wait_for
from tests.marks import slow_cases

MOST_WORKERS = 6


def faults_of(site):
    steps = site.farm("status", "last", "--json").json["steps"]
    return [attempt["fault"] for step in steps for attempt in step["attempts"]]


def compiled(cv):
    return Counter((event["kernel"], event["key"]) for event in cv.key_events())


def is_held(key_gate, cv, slots):
    """Whether each slot has a key that waits at the gate, so that all earlier keys have ended."""
    return len(key_gate.calls) - len(cv.key_events()) == slots


class Autoscaler:
    """As KEDA does: a worker of one slot for each piece of waiting work, less those that are starting."""

    def __init__(self, site, soc):
        self.workers, self.web = {}, Web(site)
        self._site, self._soc = site, soc

    @property
    def running(self):
        return {name: worker for name, worker in self.workers.items() if worker.is_running}

    def until(self, condition):
        wait_for(lambda: self._scale() or condition())

    def _scale(self):
        labels = tuple(f"farm_waiting_work {arch} {self._soc} " for arch in ("", platform.machine()))
        waiting = sum(value for name, value in self.web.metrics().items() if name.startswith(labels))
        starting = sum("worker_started" not in worker.stderr for worker in self.running.values())
        for _ in range(min(int(waiting) - starting, MOST_WORKERS - len(self.running))):
            name = f"w{len(self.workers)}"
            flags = (
                "--name",
                name,
                "--soc",
                self._soc,
                "--slots",
                1,
                "--stop-within",
                5,
                "--exit-when-idle",
                3,
            )
            self.workers[name] = self._site.start("worker", *flags, FARM_HOME=self._site.folder / name)


def test_a_farm_grows_from_nothing_on_the_gauge_loses_a_third_and_shrinks_again(site, farm, cv, key_gate):
    cv.control(keys(24), seconds=0.2)
    scaler, names = Autoscaler(site, cv.soc), [f"w{number}" for number in range(3 * MOST_WORKERS)]
    key_gate.hold(*names)
    # With no toolkit of its own, it cannot even plan until a worker has come.
    build = farm.submit(LINEAR, "--wait", "--json", PATH=os.defpath, ASCEND_HOME_PATH="")
    scaler.until(lambda: is_held(key_gate, cv, MOST_WORKERS))
    key_gate.release()
    scaler.until(lambda: len(cv.events("key ending")) >= 12)
    key_gate.hold(*names)
    scaler.until(lambda: is_held(key_gate, cv, MOST_WORKERS))

    finished, with_kernels = set(compiled(cv)), {event["worker"] for event in cv.events("start")}
    stopped = sorted(scaler.running, key=lambda name: name not in with_kernels)[: MOST_WORKERS // 3]
    for name in stopped:
        scaler.workers[name].signal(signal.SIGTERM)
    scaler.until(lambda: not scaler.running.keys() & set(stopped))
    key_gate.release()
    scaler.until(lambda: not (build.is_running or scaler.running))

    farm.finish(build, LINEAR)
    assert set(faults_of(site)) == {"interrupted"} and {compiled(cv)[key] for key in finished} == {1}
    assert all(worker.wait() for worker in scaler.workers.values())
    metrics = scaler.web.metrics()
    assert (metrics["farm_workers"], metrics["farm_kernels_total built"]) == (0, 3)
    assert metrics["farm_keys_total built"] == 72 and metrics["farm_wait_seconds_total"] > 0
    assert not farm.keys("queue:worker:*")


@pytest.mark.parametrize("store", ["bucket", *slow_cases("redis")])
def test_a_worker_with_a_deadline_hands_back_its_kernel_and_keeps_its_keys(
    site, farm, cv, key_gate, store, request
):
    if store == "bucket":
        site.env["FARM_STORE"] = request.getfixturevalue("bucket").url
    cv.control(keys(8), {"match": ".", "key": 5, "do": "hang", "times": 1})
    a, build, web = farm.worker("a", "--stop-within", 4), farm.submit(PLAIN), Web(site)
    wait_for(lambda: cv.events("child"))
    left = 8 - len(compiled(cv))
    wait_for(lambda: sum(n for name, n in web.metrics().items() if "waiting_work" in name) == left)
    assert site.farm("workers", "--json").json["queues"][0]["keys"] == left > 0
    a.signal(signal.SIGTERM)
    a.wait()
    farm.worker("b")
    farm.finish(build, PLAIN)
    assert [key for (_, key), times in compiled(cv).items() if times > 1] == [5]
    assert faults_of(site) == ["interrupted"]


def test_a_kill_that_was_announced_is_nobodys_fault_however_often_it_comes(site, farm, gate):
    gate.hold(*"abc")
    workers, build = {name: farm.worker(name) for name in "abc"}, farm.submit(PLAIN)
    for number in (1, 2, 3):
        worker = workers[name := gate.call(number).worker]
        worker.signal(signal.SIGTERM)
        wait_for(lambda name=name: farm.paused(name) == "stopping")
        kill_all([*worker.descendants(), worker])
    farm.worker("d")
    farm.finish(build, PLAIN)
    assert faults_of(site) == ["interrupted"] * 3
