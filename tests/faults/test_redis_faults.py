import shutil
import time

import pytest

from tests.faults.farm_under_test import DIAGNOSTIC, LEASE, ONE, THREE, TWO, logged
from tests.harness import wait_for


def back_up(server):
    shutil.copytree(server.folder / "appendonlydir", server.folder / "backup")


def go_back(server):
    """Restarts Redis with its backup, or with nothing if it has none."""
    server.stop()
    shutil.rmtree(server.folder / "appendonlydir")
    if (server.folder / "backup").exists():
        (server.folder / "backup").rename(server.folder / "appendonlydir")
    server.start()


def test_running_compiles_survive_an_outage_longer_than_their_leases(farm, gate):
    gate.hold("a")
    a, build = farm.worker("a", slots=2), farm.submit(THREE)
    gate.call(2)
    farm.redis.stop()
    overdue = time.monotonic() + LEASE + 1
    logged(a, "redis_away")
    wait_for(lambda: time.monotonic() > overdue)
    farm.redis.start()
    farm.let_beat("a", LEASE + 1)
    gate.release()
    farm.finish(build, THREE)
    assert gate.workers == "aaa"


@pytest.mark.parametrize("data", ["empty", "older"])
def test_a_build_finishes_though_redis_loses_its_inputs_and_results(farm, gate, data):
    gate.hold("a", "b")
    farm.worker("a")
    build = farm.submit(THREE)
    gate.call(1)
    if data == "older":
        back_up(farm.redis)
    # Two kernels are built and forgotten, while the third runs.
    b = farm.worker("b")
    gate.release("b")
    wait_for(lambda: b.stderr.count("step_built") == 2)
    go_back(farm.redis)
    logged(build, "Posting its work again")
    gate.release()
    farm.finish(build, THREE)
    assert len(gate.calls) >= 5
    wait_for(lambda: len(farm.board.workers()) == 2)


def test_a_failing_build_does_not_wait_for_a_start_that_redis_has_forgotten(farm, gate):
    gate.hold("a", "b")
    farm.worker("a")
    build = farm.submit(TWO)
    gate.call(1)
    back_up(farm.redis)
    b = farm.worker("b")
    gate.call(2)
    farm.let_beat("b", 1)
    b.kill()
    go_back(farm.redis)
    gate.spoil("a", DIAGNOSTIC)
    gate.release()
    assert "error: spoiled" in build.wait(1, patience=120).stdout


def test_a_worker_takes_work_again_after_redis_host_reboots_without_a_word(cluster, cv):
    a = cluster.start_worker("a", 1)
    wait_for(lambda: any(client["cmd"] == "brpop" for client in cluster.redis.client_list()))
    # Frozen between two answers, the consumer has nothing to send again, which would reveal the reboot.
    cluster.redis.client_pause(600_000, all=False)
    wait_for(lambda: "redis_away" in a.stderr)
    cluster.network.cut("redis")
    cluster.stop_redis("empty")
    cluster.network.reboot("redis")
    cluster.start_redis()
    cluster.submit("--ops", ONE, "--wait").wait(patience=120)
    cv.check("--ops", ONE)


def test_a_redis_that_stays_away_ends_the_build_but_not_the_worker(farm, gate):
    gate.hold("a")
    farm.worker("a", FARM_REDIS_GRACE=2)
    build = farm.submit(ONE, FARM_REDIS_GRACE=2)
    gate.call(1)
    farm.redis.stop()
    said = build.wait(3).stderr
    assert f"error: Redis at {farm.redis.url} is unreachable" in said and "(redis_grace)" in said
    assert "is unreachable" in farm.submit(ONE).wait(3).stderr
    gate.release()
    farm.redis.start()
    farm.finish(farm.submit(ONE, "--wait"), ONE)


def test_a_full_redis_ends_the_build_with_the_cause_and_can_be_trimmed(site, farm, gate):
    gate.hold("a")
    farm.worker("a")
    build = farm.submit(ONE, FARM_REDIS_GRACE=2)
    gate.call(1)
    farm.redis.client.config_set("maxmemory", 1)
    gate.release()
    assert f"error: Redis at {farm.redis.url} is full. Raise its maxmemory" in build.wait(3).stderr
    site.farm("cache", "gc", "--limit", 1)
    farm.redis.client.config_set("maxmemory", 0)
    farm.finish(farm.submit(ONE, "--wait"), ONE)
